"""A `Classifier` in a forked process, as with `gunicorn --preload`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dgdeploy import ModelError
from dgdeploy.runtime.backends import BACKEND_REGISTRY
from dgdeploy.runtime.cuda.driver import Gpu
from tests.helpers.graphs import write_model

# Forks before the first image, after a warm-up, and from a child. SIGALRM ends a deadlock.
FORK_SCRIPT = """
import os, signal, sys
import numpy as np
from dgdeploy import Classifier

classifier = Classifier("model.onnx", sys.argv[1], threads=2)
frame = np.random.default_rng(0).integers(0, 256, (301, 403, 3), np.uint8)

def print_embedding():
    assert len(list(classifier.predict_many([frame[:20, :20]] * 104))) == 104
    print(classifier.embed(frame, "bgr").tobytes().hex(), flush=True)

def run_child(depth):
    if os.fork() == 0:
        signal.alarm(20)
        print_embedding()
        if depth > 1:
            run_child(depth - 1)
        classifier.close()
        Classifier("model.onnx", sys.argv[1]).predict(frame)
        sys.exit(0)
    assert os.wait()[1] == 0

signal.alarm(50)
run_child(1)
print_embedding()
run_child(2)
os.remove("model.onnx")
print_embedding()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_classifier_gives_the_same_output_in_forked_processes(backend):
    if reason := BACKEND_REGISTRY[backend].get_unavailable_reason():
        pytest.skip(reason)
    write_model(Path("model.onnx"))
    output = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT, backend], timeout=60)
    embeddings = output.split()
    assert embeddings == [embeddings[0]] * 5


def test_gpu_rejects_a_forked_process():
    gpu = Gpu("GPU", "8.7", (12, 6), None, process_id=os.getppid())
    with pytest.raises(ModelError, match="'spawn'"):
        gpu.check_process()
