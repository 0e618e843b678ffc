import math
import shutil
import subprocess
import sys
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image

from dgdeploy import Classifier, DgdeployError
from dgdeploy.runtime.backends import list_installed_backends


@pytest.fixture(scope="module")
def model(exported):
    with Classifier(exported.model()) as model:
        yield model


@pytest.fixture
def files(shapes):
    return sorted((shapes / "print").rglob("*.png"))


def test_predict_classifies_new_images(model, files):
    predictions = [model.predict(file) for file in files]
    is_correct = [
        prediction.label == file.parent.name
        for prediction, file in zip(predictions, files, strict=True)
    ]
    assert np.mean(is_correct) > 0.8
    for prediction in predictions:
        assert (
            prediction.confidence
            == prediction.probabilities[model.classes.index(prediction.label)]
            == prediction.probabilities.max()
        )
        assert prediction.probabilities.sum() == pytest.approx(1)


def test_predict_is_identical_for_every_input_type(model, files):
    with Image.open(files[0]) as image:
        frame = np.asarray(image)
        inputs = [str(files[0]), files[0].read_bytes(), image, frame]
        predictions = [*map(model.predict, inputs), model.predict(frame[..., ::-1], channels="bgr")]
    assert {prediction.probabilities.tobytes() for prediction in predictions} == {
        predictions[0].probabilities.tobytes()
    }
    assert model.embed(frame).shape == (96,)


def test_predict_many_streams_in_order(model, files):
    expected = [model.predict(file).confidence for file in files]
    infinite_source = (files[index % len(files)] for index in count())
    assert [
        prediction.confidence
        for prediction in islice(model.predict_many(infinite_source), len(files))
    ] == expected


def test_predict_many_allows_reused_frame_buffer(model, files):
    def generate_frames():
        frame = np.empty((32, 32, 3), np.uint8)
        for file in files:
            frame[:] = Image.open(file)
            yield frame

    actual = [prediction.confidence for prediction in model.predict_many(generate_frames())]
    assert actual == [model.predict(file).confidence for file in files]


def test_predict_many_raises_or_yields_image_error_in_order(model, files):
    stream = model.predict_many([files[0], b"corrupt", files[1]])
    assert next(stream).label == model.predict(files[0]).label
    with pytest.raises(DgdeployError, match="Cannot read"):
        next(stream)
    results = model.predict_many([files[0], b"corrupt", files[1]], errors="yield")
    assert [isinstance(result, DgdeployError) for result in results] == [False, True, False]


def test_classifier_rejects_invalid_usage(exported, files):
    with Classifier(exported.model()) as model, pytest.raises(DgdeployError, match="call predict"):
        next(model.predict_many(str(files[0])))
    with pytest.raises(DgdeployError, match="closed"):
        model.predict(files[0])
    with pytest.raises(DgdeployError, match="Did you mean 'cpu'"):
        Classifier(exported.model(), backend="CPU")


@pytest.mark.parametrize("fraction", [0, 1e-9, 0.5, 0.999])
def test_classifier_rejects_truncated_model(exported, tmp_path, fraction):
    content = exported.model().read_bytes()
    (tmp_path / "truncated.onnx").write_bytes(content[: math.ceil(fraction * len(content))])
    with pytest.raises(DgdeployError, match=r"truncated\.onnx"):
        Classifier(tmp_path / "truncated.onnx")


def run_without_modules(modules, *arguments):
    """Run a command in a subprocess in which importing `modules` fails."""
    script = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n"
    script += "from dgdeploy.cli import main; main()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


TRAINING_MODULES = ["torch", "torchvision", "timm", "onnx", "safetensors", "filelock", "matplotlib"]


def test_device_commands_need_no_torch(exported, files):
    shutil.copy(exported.model("int8"), "alone.onnx")
    process = run_without_modules(TRAINING_MODULES, "predict", "alone.onnx", files[0])
    assert (process.returncode, "circle" in process.stdout.splitlines()[1].split()) == (0, True)
    assert (
        run_without_modules(TRAINING_MODULES, "bench", "alone.onnx", "--seconds", 0.05).returncode
        == 0
    )
    assert run_without_modules(TRAINING_MODULES, "verify", exported.model()).returncode == 0


def test_help_imports_no_optional_dependency():
    process = run_without_modules([*TRAINING_MODULES, "onnxruntime", "scipy"], "--help")
    assert (process.returncode, "train" in process.stdout) == (0, True)


def test_missing_extra_error_has_install_command(exported, recipe, files):
    process = run_without_modules(TRAINING_MODULES, "train", recipe)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert 'pip install "dgdeploy[train,cpu]"' in process.stderr
    process = run_without_modules(
        ["onnxruntime", "openvino"], "predict", exported.model(), files[0]
    )
    assert process.returncode == 2
    assert 'pip install "dgdeploy[cpu]"' in process.stderr


@pytest.mark.parametrize("backend", list_installed_backends(".onnx", "int8"))
@pytest.mark.parametrize("make_source", [list, iter])
def test_predict_many_matches_predict_on_long_stream(exported, files, backend, make_source):
    """The batch size is 4. One batch has an unreadable image, and the last batch is short."""
    images = [*files * 3, b"corrupt", *files[:6]]
    with Classifier(exported.model("int8"), backend) as model:
        actual = list(model.predict_many(make_source(images), errors="yield"))
        assert isinstance(actual.pop(3 * len(files)), DgdeployError)
        expected = [model.predict(file).probabilities for file in images if file != b"corrupt"]
    np.testing.assert_allclose(
        [prediction.probabilities for prediction in actual], expected, atol=1e-5
    )
