"""The contract of every backend. `pytest -m gpu` runs it on a real GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.runtime.backends import BACKEND_REGISTRY, open_backend
from dgdeploy.runtime.trt.library import get_library_unavailable_reason
from tests.helpers.fake_gpu import fake_cuda_provider, fake_gpu
from tests.helpers.graphs import (
    CLASSES,
    evaluate_graph,
    make_frames,
    make_graph,
    make_tiny_graph,
    write_model,
)

MAX_BATCH = 4
GPU_VARIANTS = ["cuda", "tensorrt", "tensorrt+graphs", "tensorrt+rtx", "tensorrt+rtx+graphs"]
BACKEND_VARIANTS = [
    *(name for name, backend_class in BACKEND_REGISTRY.items() if not backend_class.on_gpu),
    *(f"{variant}+fake" for variant in GPU_VARIANTS),
    *(pytest.param(variant, marks=pytest.mark.gpu) for variant in GPU_VARIANTS),
]
FRAMES = make_frames(2 * MAX_BATCH + 1)
EXPECTED = evaluate_graph(make_tiny_graph(), FRAMES)


@pytest.fixture(scope="module", params=BACKEND_VARIANTS)
def backend_arguments(request, tmp_path_factory):
    """The arguments that open the tiny model on one backend."""
    name, *flags = request.param.split("+")
    directory = tmp_path_factory.mktemp("model")
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("DGDEPLOY_CACHE", str(directory))
        if "fake" in flags:
            stack.enter_context(fake_gpu())
            stack.enter_context(fake_cuda_provider())
        if reason := BACKEND_REGISTRY[name].get_unavailable_reason():
            pytest.skip(reason)
        path = write_model(directory / "model.onnx")
        if name == "tensorrt":
            builder = "tensorrt_rtx" if "rtx" in flags else "tensorrt"
            if reason := get_library_unavailable_reason(builder):
                pytest.skip(reason)
            path = workflows.build(path, rtx="rtx" in flags, max_batch=MAX_BATCH).path
        yield (path, name), {"cuda_graphs": "graphs" in flags}


@pytest.fixture
def backend(backend_arguments):
    with closing(open_backend(*backend_arguments[0], **backend_arguments[1])) as opened_backend:
        yield opened_backend


def assert_outputs_match(outputs, indices):
    for actual, expected in zip(outputs, EXPECTED, strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected[indices], rtol=1e-4, atol=1e-4)


def test_backend_reports_name_version_and_device(backend, backend_arguments):
    assert backend.name == backend_arguments[0][1]
    assert backend.card.classes == CLASSES
    assert any(character.isdigit() for character in backend.version)
    assert backend.device


def test_infer_matches_reference_for_every_batch_size(backend):
    for size in (1, 3, MAX_BATCH, MAX_BATCH + 1, len(FRAMES), 1):
        # The second call captures a CUDA graph, and the third call reuses it.
        for offset in range(3):
            indices = (np.arange(size) + offset) % len(FRAMES)
            assert_outputs_match(backend.infer(FRAMES[indices]), indices)


def test_infer_accepts_strided_read_only_batch(backend):
    batch = np.asfortranarray(FRAMES)[::-2]
    batch.flags.writeable = False
    assert_outputs_match(backend.infer(batch), slice(None, None, -2))


def test_infer_returns_independent_arrays(backend):
    first = backend.infer(FRAMES[:2])
    backend.infer(FRAMES[2:4]).logits[:] = 0
    backend.close()
    assert_outputs_match(first, slice(0, 2))


@pytest.mark.parametrize(
    "batch", [FRAMES[0], FRAMES[:0], FRAMES[:, :1], FRAMES[..., :1], FRAMES / 255], ids=np.shape
)
def test_infer_rejects_malformed_batch_and_stays_usable(backend, batch):
    with pytest.raises(DgdeployError, match="uint8 images of shape"):
        backend.infer(batch)
    assert_outputs_match(backend.infer(FRAMES[:1]), [0])


def test_infer_throughput_is_thread_safe(backend):
    index_batches = [np.arange(start, start + 1 + start % 8) % len(FRAMES) for start in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda indices: backend.infer_throughput(FRAMES[indices]), index_batches)
        )
    backend.close()
    for outputs, indices in zip(results, index_batches, strict=True):
        assert_outputs_match(outputs, indices)
    with pytest.raises(DgdeployError, match="closed"):
        backend.infer_throughput(FRAMES[:1])


@pytest.mark.parametrize("name", ["cpu", "openvino"])
@pytest.mark.parametrize("update", ["replaced", "removed"])
def test_predict_many_keeps_model_when_file_changes(name, update):
    if reason := BACKEND_REGISTRY[name].get_unavailable_reason():
        pytest.skip(reason)
    path = write_model(Path("model.onnx"))
    with Classifier(path, name, threads=2) as model:
        path.unlink()
        if update == "replaced":
            write_model(path, make_graph("features = Conv (x, kernel)", head=-np.ones((3, 16))))
        actual = [prediction.probabilities for prediction in model.predict_many([*FRAMES] * 15)]
    np.testing.assert_allclose(actual[-len(FRAMES) :], actual[: len(FRAMES)], atol=1e-5)


def test_infer_is_thread_safe(backend):
    index_batches = [
        np.arange(start, start + 1 + start // 4 % 5) % len(FRAMES) for start in range(160)
    ]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda indices: backend.infer(FRAMES[indices]), index_batches))
    for indices, outputs in zip(index_batches, results, strict=True):
        assert_outputs_match(outputs, indices)


def test_close_during_inference_gives_result_or_closed_error(backend):
    def infer_or_close(call_index):
        if call_index == 20:
            backend.close()
        try:
            assert_outputs_match(backend.infer(FRAMES[:3]), slice(0, 3))
        except DgdeployError as error:
            return str(error)

    with ThreadPoolExecutor(8) as pool:
        error_messages = list(pool.map(infer_or_close, range(60)))
    assert set(error_messages) == {None, "This model is closed. Open it again."}


def test_classifier_matches_reference_on_backend(backend_arguments):
    with Classifier(*backend_arguments[0], **backend_arguments[1]) as model:
        labels = [prediction.label for prediction in model.predict_many(FRAMES)]
        np.testing.assert_allclose(model.embed(FRAMES[1]), EXPECTED[1][1], rtol=1e-4, atol=1e-4)
    assert labels == [CLASSES[class_index] for class_index in EXPECTED[0].argmax(1)]


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory from /proc")
def test_backend_leaks_no_memory_over_10_000_calls_and_50_opens(backend_arguments):
    def measure_resident_bytes(open_count, call_count):
        for _ in range(open_count):
            backend = open_backend(
                *backend_arguments[0], **backend_arguments[1]
            )  # dropped, and never closed
            backend.infer(FRAMES[:1])
        for _ in range(call_count):
            backend.infer(FRAMES[:1])
        del backend
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    baseline_bytes = measure_resident_bytes(5, 500)
    assert measure_resident_bytes(50, 10_000) - baseline_bytes < 8 * 2**20
