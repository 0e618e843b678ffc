"""`Classifier` with a frame file, on inputs in host memory."""

import io
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from dgdeploy import Classifier, DgdeployError, ImageError
from dgdeploy.runtime import card as card_module
from dgdeploy.runtime.backends import list_installed_backends
from dgdeploy.runtime.card import Calibration, read_card
from dgdeploy.runtime.frame import MAX_FRAME_SIDE, FrameConfig, to_frame
from dgdeploy.runtime.ood import OodDetector
from dgdeploy.runtime.pixels import PreprocessConfig, to_pixels
from tests.helpers.fake_gpu import fake_cuda_provider, fake_gpu
from tests.helpers.graphs import make_frames, write_frame_model, write_model

FRAMES = make_frames(6).repeat(5, axis=1).repeat(5, axis=2)
SIZE = (60, 40)


@pytest.fixture
def reference(tmp_path):
    with Classifier(write_model(tmp_path / "model.onnx"), "cpu") as classifier:
        yield classifier


def encode_png(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG")
    return buffer.getvalue()


def assert_same_probabilities(predictions, reference, frames, tolerance=1e-4):
    actual = [prediction.probabilities for prediction in predictions]
    expected = [reference.predict(frame).probabilities for frame in frames]
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("file_channels", ["rgb", "bgr"])
def test_predict_converts_all_input_types_to_frames(tmp_path, reference, file_channels):
    frame = FRAMES[0]
    with Classifier(write_frame_model(tmp_path / "a.onnx", SIZE, file_channels)) as classifier:
        predictions = [
            classifier.predict(frame),
            classifier.predict(frame[..., ::-1], channels="bgr"),
            classifier.predict(encode_png(frame), channels="bgr"),
            classifier.predict(Image.fromarray(frame)),
            classifier.predict(frame.astype(np.uint16) << 8),
        ]
        with pytest.raises(DgdeployError, match="channels must be 'rgb' or 'bgr', got 'yuv'"):
            classifier.predict(frame, channels="yuv")
    assert_same_probabilities(predictions, reference, [frame] * 5)


@pytest.mark.parametrize("backend", ["cpu", "openvino", "cuda"])
@pytest.mark.parametrize("size", [SIZE, None])
def test_predict_many_takes_frames_of_mixed_sizes(tmp_path, reference, backend, size):
    frames = [FRAMES[index % 6].repeat(1 + index % 3, axis=1) for index in range(105)]
    with ExitStack() as exit_stack:
        if backend == "cuda":
            exit_stack.enter_context(fake_gpu())
            exit_stack.enter_context(fake_cuda_provider())
        elif backend not in list_installed_backends(".onnx"):
            pytest.skip(f"{backend} is not installed")
        path = write_frame_model(tmp_path / "a.onnx", size)
        classifier = exit_stack.enter_context(Classifier(path, backend))
        *predictions, error = classifier.predict_many([*frames, b"text"], errors="yield")
    assert isinstance(error, ImageError)
    # A synthetic frame has rounding errors.
    assert_same_probabilities(predictions, reference, frames, 0.01 if size else 1e-4)


def test_predict_many_copies_frame_from_reused_buffer(tmp_path, reference):
    def iter_frames():
        buffer = np.empty_like(FRAMES[0])
        for frame in FRAMES:
            buffer[:] = frame
            yield buffer
        buffer[:] = 0

    with Classifier(write_frame_model(tmp_path / "a.onnx", SIZE)) as classifier:
        assert_same_probabilities(classifier.predict_many(iter_frames()), reference, FRAMES)


def test_predict_keeps_review_thresholds_and_unfamiliar_flag(tmp_path, reference):
    probabilities = np.sort([reference.predict(frame).probabilities for frame in FRAMES])
    gaps = np.log(probabilities[:, -1] / probabilities[:, -2])
    margin = float(np.median(gaps))
    center = reference.embed(FRAMES[0]).astype("<f2").tobytes()
    path = write_frame_model(
        tmp_path / "a.onnx",
        SIZE,
        temperature=3.0,
        calibration=Calibration(id="0", site="a", image_count=6, review_margins=(margin,) * 3),
        ood_detector=OodDetector((center,), 1, 1e-4),
    )
    with Classifier(path) as classifier:
        predictions = list(classifier.predict_many(FRAMES))
    assert [prediction.needs_review for prediction in predictions] == (gaps < margin).tolist()
    assert [prediction.unfamiliar for prediction in predictions] == [False] + [True] * 5


def test_to_frame_synthesizes_only_above_size_limit():
    frame = np.zeros((10, MAX_FRAME_SIDE + 1, 3), np.uint8)
    pixels = PreprocessConfig(8, 12)
    assert to_frame(frame, FrameConfig(None), pixels).shape == (20, 30, 3)
    assert np.shares_memory(to_frame(frame[:, 1:], FrameConfig(None), pixels), frame)


@pytest.mark.parametrize("region", [None, (0.5, 0.2, 0.9, 0.6)])
@pytest.mark.parametrize("size", [(1920, 1080), (301, 203)])
def test_to_frame_keeps_pixels_of_image_of_another_size(size, region):
    preprocess_config = PreprocessConfig(48, 64, region=region)
    image = np.random.default_rng(0).integers(
        (100, 60, 160), (140, 100, 200), (50, 70, 3), np.uint8
    )
    frame = to_frame(image, FrameConfig(size, "bgr"), preprocess_config)
    assert frame.shape == (size[1], size[0], 3)
    actual = to_pixels(frame, preprocess_config, "bgr").astype(int)
    assert abs(actual - to_pixels(image, preprocess_config)).mean() < 0.3


def test_release_with_card_format_2_refuses_only_frame_file(tmp_path, monkeypatch):
    frame_path = write_frame_model(tmp_path / "model.frame.onnx", SIZE)
    path = write_model(tmp_path / "model.onnx")
    monkeypatch.setattr(card_module, "CARD_FORMAT_VERSION", 2)
    assert read_card(path).frame is None
    with pytest.raises(DgdeployError, match=r"has format 3.* up to 2\. Upgrade dgdeploy"):
        read_card(frame_path)
