"""Frame engines on a real GPU, with PyTorch tensors as frames."""

import numpy as np
import pytest

from dgdeploy import Classifier, ImageError, workflows
from dgdeploy.quantization.fp16 import to_fp16
from dgdeploy.runtime.cuda.driver import get_gpu_unavailable_reason
from dgdeploy.runtime.pixels import PreprocessConfig, to_pixels
from dgdeploy.runtime.trt.library import get_library_unavailable_reason
from tests.helpers.graphs import make_frames, make_pixel_graph, make_tiny_graph, write_frame_model

pytestmark = pytest.mark.gpu

PIXELS = PreprocessConfig(224, 224)
CROPPED_PIXELS = PreprocessConfig(224, 224, region=(0.35, 0.1, 0.9, 0.8))
FRAME = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
DELAY_CYCLES = 500_000_000  # about 0.3 s


def build_engine(model_path):
    if reason := get_gpu_unavailable_reason("tensorrt"):
        pytest.skip(reason)
    rtx = get_library_unavailable_reason("tensorrt") is not None
    if rtx and (reason := get_library_unavailable_reason("tensorrt_rtx")):
        pytest.skip(reason)
    return workflows.build(model_path, rtx=rtx).path


def build_pixel_engine(directory, size, pixels):
    """Build an engine whose embedding is the resized frame."""
    graph = make_pixel_graph(pixels.height, pixels.width)
    return build_engine(write_frame_model(directory / "a.onnx", size, graph=graph, pixels=pixels))


def assert_resized(classifier, image, frame):
    expected = to_pixels(frame, classifier.card.pixels).ravel()
    errors = abs(classifier.embed(image) - expected)
    assert errors.max() <= 1, frame.shape
    assert errors.mean() <= 0.02, frame.shape


@pytest.fixture(scope="module")
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return module


@pytest.fixture(scope="module", params=[False, True], ids=["launches", "cuda graphs"])
def classifier(request, tmp_path_factory):
    engine_path = build_pixel_engine(tmp_path_factory.mktemp("fixed"), (1920, 1080), PIXELS)
    with Classifier(engine_path, cuda_graphs=request.param) as classifier:
        yield classifier


def test_engine_of_fixed_size_matches_to_pixels(classifier):
    for frame in (FRAME, FRAME[::-1], FRAME):
        assert_resized(classifier, frame, frame)


@pytest.mark.parametrize("pixels", [PIXELS, CROPPED_PIXELS], ids=["whole frame", "region"])
def test_engine_of_any_size_matches_to_pixels(tmp_path, pixels):
    large_frame = np.tile(FRAME, (3, 2, 1))
    with Classifier(build_pixel_engine(tmp_path, None, pixels)) as classifier:
        for frame in (FRAME, FRAME[:227, :227], FRAME[:777, :1001], FRAME[:1, :1], large_frame):
            assert_resized(classifier, frame, frame)


def test_fp16_engine_matches_onnx_runtime(tmp_path):
    graph = to_fp16(make_tiny_graph(), make_frames(2)[:, None])
    path = write_frame_model(tmp_path / "a.onnx", (1920, 1080), graph=graph, precision="fp16")
    with Classifier(build_engine(path)) as engine, Classifier(path, "cpu") as reference:
        for frame in (FRAME, np.full_like(FRAME, 255)):
            np.testing.assert_allclose(engine.embed(frame), reference.embed(frame), atol=0.03)


def test_predict_takes_contiguous_tensor(classifier, torch):
    assert_resized(classifier, torch.from_numpy(FRAME).cuda(), FRAME)


@pytest.mark.parametrize("padding", [1, 128])
def test_predict_takes_view_with_padded_rows(classifier, torch, padding):
    padded = np.pad(FRAME, ((2, 0), (padding, 0), (0, 0)))
    assert_resized(classifier, torch.from_numpy(padded).cuda()[2:, padding:], FRAME)


@pytest.mark.parametrize("version", [2, 3])
def test_predict_waits_for_pending_write(classifier, torch, version):
    source = torch.from_numpy(FRAME).cuda()
    tensor = torch.zeros_like(source)
    classifier.embed(tensor)  # a first call compiles kernels, which would hide a missing wait
    stream = torch.cuda.Stream()

    class StreamArray:
        __cuda_array_interface__ = tensor.__cuda_array_interface__ | {
            "version": 3,
            "stream": stream.cuda_stream,
        }

    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        tensor.copy_(source)
    assert not stream.query()
    assert_resized(classifier, tensor if version == 2 else StreamArray(), FRAME)


def test_predict_rejects_planar_tensor_and_host_address(classifier, torch):
    planar = torch.zeros((3, 1080, 1920), dtype=torch.uint8, device="cuda")
    with pytest.raises(ImageError, match="strides"):
        classifier.predict(planar.permute(1, 2, 0))

    class HostArray:
        __cuda_array_interface__ = FRAME.__array_interface__

    with pytest.raises(ImageError, match="is not CUDA memory"):
        classifier.predict(HostArray())
