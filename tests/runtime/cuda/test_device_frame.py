"""Frames in GPU memory, on the fake driver."""

import numpy as np
import pytest

from dgdeploy import Classifier, DgdeployError, ImageError, ModelError, workflows
from tests.helpers.fake_gpu import FakeCudaArray, fake_gpu
from tests.helpers.graphs import make_frames, write_frame_model, write_model

FRAMES = make_frames(4).repeat(5, axis=1).repeat(5, axis=2)
FRAME = FRAMES[0]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    models = {
        "pixels": write_model(directory / "pixels.onnx"),
        "fixed": write_frame_model(directory / "fixed.onnx", (60, 40)),
        "any": write_frame_model(directory / "any.onnx", None, "bgr"),
    }
    with fake_gpu():
        engines = {
            name: workflows.build(path, rtx=True, out=path.with_suffix(".plan")).path
            for name, path in models.items()
        }
    return engines | {"onnx": models["fixed"], "any onnx": models["any"]}


@pytest.fixture
def gpu():
    with fake_gpu() as fake:
        yield fake


@pytest.fixture
def classifier(gpu, paths):
    with Classifier(paths["fixed"]) as classifier:
        yield classifier


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize(
    ("producer", "context_synchronization_count"),
    [
        ({"stream": None}, 0),
        ({"stream": 1}, 0),
        ({"stream": 2}, 0),
        ({"stream": 0x77}, 0),
        ({"stream": 0x77, "version": 2}, 1),
    ],
)
def test_predict_waits_for_producer_and_copies_on_device(
    gpu, classifier, producer, context_synchronization_count, padding
):
    prediction = classifier.predict(FakeCudaArray(gpu, FRAME, padding=padding, **producer))
    assert "cuMemcpyHtoDAsync" not in gpu.calls
    assert gpu.calls.get("cuCtxSynchronize", 0) == context_synchronization_count
    np.testing.assert_array_equal(prediction.probabilities, classifier.predict(FRAME).probabilities)


def test_engine_of_any_size_takes_changing_sizes(gpu, paths):
    with (
        Classifier(paths["any"], cuda_graphs=True) as engine,
        Classifier(paths["any onnx"], "cpu") as reference,
    ):
        for frame in (FRAME, FRAME, FRAME[:9, :31], FRAME[:1, :1], FRAME):
            expected = reference.embed(frame, "bgr")
            np.testing.assert_allclose(engine.embed(FakeCudaArray(gpu, frame), "bgr"), expected)
            np.testing.assert_allclose(engine.embed(frame, "bgr"), expected)


def test_predict_many_reads_reused_buffer_before_next_item(gpu, classifier):
    def iter_frames():
        array = FakeCudaArray(gpu, FRAME)
        for frame in FRAMES:
            array.write(frame)
            yield array
        yield FakeCudaArray(gpu, FRAME[1:])
        yield FRAME

    *predictions, error, host_prediction = classifier.predict_many(iter_frames(), errors="yield")
    assert isinstance(error, ImageError)
    for prediction, frame in zip([*predictions, host_prediction], [*FRAMES, FRAME], strict=True):
        expected = classifier.predict(frame).probabilities
        np.testing.assert_array_equal(prediction.probabilities, expected)


@pytest.mark.parametrize(
    ("frame", "options", "expected_message"),
    [
        (FRAME.astype(np.float32), {}, "must be uint8 .* got float32"),
        (FRAME.transpose(2, 0, 1), {}, r"got uint8 of \(3, 40, 60\)"),
        (FRAME[1:], {}, "it is 60x39 .* takes 60x40 RGB frames"),
        (FRAME, {"strides": (60, 1, 2400)}, r"strides are \(60, 1, 2400\)"),
        (FRAME, {"strides": (-180, 3, 1)}, r"strides are \(-180, 3, 1\)"),
        (FRAME, {"strides": (180, 3, -1)}, r"strides are \(180, 3, -1\)"),
        (FRAME, {"ordinal": 1}, "on GPU 1, and the engine is on GPU 0"),
        (FRAME, {"data": (0x10, False)}, "0x10 is not CUDA memory"),
        (FRAME, {"mask": object()}, "has a mask"),
        (FRAME, {"stream": 0}, "its stream is 0"),
    ],
)
def test_predict_rejects_unusable_array(gpu, classifier, frame, options, expected_message):
    with pytest.raises(ImageError, match=expected_message):
        classifier.predict(FakeCudaArray(gpu, frame, **options))
    classifier.predict(FakeCudaArray(gpu, FRAME))


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("any", "channels='rgb', and the engine takes BGR frames of any size up to 4096x4096"),
        ("pixels", "Build one from model.frame.onnx"),
        ("onnx", "on the GPU with the cpu backend"),
    ],
)
def test_predict_rejects_array_for_other_model(gpu, paths, name, expected_message):
    with Classifier(paths[name]) as classifier, pytest.raises(ImageError, match=expected_message):
        classifier.predict(FakeCudaArray(gpu, FRAME))


@pytest.mark.parametrize("name", ["cuPointerGetAttribute", "cuMemcpyDtoDAsync"])
def test_predict_reports_failed_driver_call_as_model_error(gpu, classifier, name):
    gpu.failing_call = (name, 1)
    with pytest.raises(ModelError, match=f"{name} failed"):
        classifier.predict(FakeCudaArray(gpu, FRAME))
    classifier.predict(FakeCudaArray(gpu, FRAME))


def test_build_rejects_batches_of_any_size(gpu, paths):
    with pytest.raises(DgdeployError, match="max_batch must be 1 for frames of any size, got 4"):
        workflows.build(paths["any onnx"], max_batch=4)
