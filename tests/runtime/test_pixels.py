"""`to_pixels` on every supported input type, file format and bit depth."""

import hashlib
import io
import multiprocessing
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from dgdeploy import DgdeployError
from dgdeploy.config.schema import DataConfig
from dgdeploy.data.builder import read_index
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.runtime.pixels import PreprocessConfig, to_pixels
from tests.helpers.images import make_image, save_image

CONFIG = PreprocessConfig(32, 48)
CONFIG_12_BIT = PreprocessConfig(32, 48, bit_depth=12)


def compute_mean_error(first, second):
    return np.abs(first.astype(int) - second).mean()


def encode_image(pixels, image_format, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_png(width, height, bits, color_type, data):
    """Build a PNG file by hand. Pillow cannot write 16-bit color, or a header without pixels."""
    header = struct.pack(">IIBBBBB", width, height, bits, color_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + data, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def make_pattern(height, width):
    """Return an image with detail at every scale, computed with integer arithmetic only."""
    y, x, channel = np.indices((height, width, 3))
    return ((x * x // 7 + y * y // 5 + x * y // 3 + 85 * channel) % 256).astype(np.uint8)


@pytest.mark.parametrize(
    ("shape", "config", "digest"),
    [
        ((227, 227), PreprocessConfig(224, 224), "5fa198a1adb849f7"),
        ((1080, 1920), PreprocessConfig(224, 224), "188655b9a03fe7bf"),
        ((501, 333), PreprocessConfig(64, 32), "11281a0c20ceccd5"),
        ((64, 320), PreprocessConfig(96, 96), "870762f0eb9b4a46"),
        ((9, 11), PreprocessConfig(32, 32), "cb66a6b4a8b7b66e"),
        ((480, 640), PreprocessConfig(32, 48, region=(0.1, 0.25, 0.7, 0.9)), "bb5a053c620a9cd7"),
    ],
)
def test_to_pixels_version_1_matches_digests(shape, config, digest):
    """Stored reference logits depend on these digests. A change needs a new version."""
    assert hashlib.sha256(to_pixels(make_pattern(*shape), config)).hexdigest()[:16] == digest


def test_to_pixels_version_1_matches_jpeg_digest(real_data):
    pixels = to_pixels(real_data / "formats/exif/Landscape_6.jpg", PreprocessConfig(224, 224))
    assert hashlib.sha256(pixels).hexdigest()[:16] == "ea32ac16043ccf05"


def test_to_pixels_antialiases_and_matches_data_loader(tmp_path):
    stripes = np.zeros((1080, 1920, 3), np.uint8)
    stripes[:, ::2] = 255
    path, config = save_image("data/a/stripes.png", stripes), PreprocessConfig(224, 224)
    runtime_pixels = to_pixels(path, config)
    assert np.abs(runtime_pixels - 127.5).max() <= 1
    (batch,) = iter_image_batches(
        read_index(DataConfig(str(tmp_path / "data"), "class")), config, 1
    )
    assert (batch[0] == runtime_pixels).all()


def test_to_pixels_is_identical_for_every_input_type():
    rgb = make_image(0, 90, 130)
    path, expected = save_image("é ü.png", rgb), to_pixels(rgb, CONFIG)
    for image in (path, str(path), path.read_bytes(), Image.open(path), np.asfortranarray(rgb)):
        assert (to_pixels(image, CONFIG) == expected).all()
    assert (to_pixels(rgb[..., ::-1], CONFIG, "bgr") == expected).all()
    assert (to_pixels(path, CONFIG, "bgr") == expected).all()  # a file ignores `channels`
    assert compute_mean_error(to_pixels(rgb[..., ::-1], CONFIG), expected) > 20


@pytest.mark.parametrize("padding_value", [0, 255])
def test_to_pixels_ignores_padding_channel(padding_value):
    rgb = make_image(0)
    bgrx = np.dstack([rgb[..., ::-1], np.full((32, 32), padding_value, np.uint8)])
    assert (to_pixels(bgrx, CONFIG, "bgr") == to_pixels(rgb, CONFIG)).all()


@pytest.mark.parametrize("region", [None, (0.3, 0.1, 0.6, 0.8)])
def test_to_pixels_matches_for_large_jpeg_and_decoded_frame(region):
    jpeg, config = (
        encode_image(make_image(1, 1203, 1801), "JPEG"),
        PreprocessConfig(96, 96, region=region),
    )
    assert (
        compute_mean_error(
            to_pixels(jpeg, config), to_pixels(np.asarray(Image.open(io.BytesIO(jpeg))), config)
        )
        < 2
    )


def test_to_pixels_returns_new_array():
    frame = make_image(0, 32, 48).copy()
    pixels = to_pixels(frame, CONFIG)
    frame[:] = 0
    assert (pixels == make_image(0, 32, 48)).all()


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (np.zeros((8, 8, 3), np.float32), "uint8 or uint16, not float32"),
        (np.zeros((3, 32, 32), np.uint8), "transpose"),
        (np.zeros((0, 8, 3), np.uint8), "height x width"),
        ([[0]], "Cannot read a list"),
        (Image.new("F", (8, 8)), "floats"),
        (Image.new("I", (8, 8), -5), "negative"),
        (b"", "it is empty"),
    ],
)
def test_to_pixels_rejects_invalid_input(image, expected_message):
    with pytest.raises(DgdeployError, match=expected_message):
        to_pixels(image, CONFIG)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>Not found</html>",
        *(
            encode_image(make_pattern(64, 64), image_format)[:900]
            for image_format in ("PNG", "JPEG")
        ),
    ],
    ids=["empty", "html", "truncated png", "truncated jpeg"],
)
def test_to_pixels_error_names_unreadable_file(content, tmp_path):
    path = tmp_path / "bad.jpg"
    path.write_bytes(content)
    with pytest.raises(DgdeployError, match=r"Cannot read .*bad\.jpg: \w"):
        to_pixels(path, CONFIG)


STORAGE_TRANSFORMS = {
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.swapaxes(0, 1),
    6: np.rot90,
    7: lambda image: np.rot90(image, 2).swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_to_pixels_applies_exif_orientation(orientation, image_format):
    upright, config = make_image(2, 200, 400), PreprocessConfig(16, 48, region=(0, 0, 0.8, 0.5))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(
        np.ascontiguousarray(STORAGE_TRANSFORMS[orientation](upright)), image_format, exif=exif
    )
    for image in (content, Image.open(io.BytesIO(content))):
        assert compute_mean_error(to_pixels(image, config), to_pixels(upright, config)) < 3


def test_to_pixels_ignores_damaged_exif():
    content = encode_image(make_image(0), "PNG", exif=b"Exif\0\0not tags at all")
    assert (to_pixels(content, CONFIG) == to_pixels(make_image(0), CONFIG)).all()


@pytest.mark.parametrize(
    ("mode", "image_format", "tolerance"),
    [
        ("RGB", "BMP", 0),
        ("RGB", "TIFF", 0),
        ("RGB", "PPM", 0),
        ("RGBA", "PNG", 0),
        ("CMYK", "TIFF", 0),
        ("CMYK", "JPEG", 3),
        ("RGB", "WEBP", 4),
        ("P", "PNG", 8),
        ("P", "GIF", 8),
    ],
)
def test_to_pixels_preserves_colors_across_modes_and_formats(mode, image_format, tolerance):
    rgb = make_image(3, 96, 144)
    content = encode_image(Image.fromarray(rgb).convert(mode), image_format)
    assert compute_mean_error(to_pixels(content, CONFIG), to_pixels(rgb, CONFIG)) <= tolerance


def test_to_pixels_expands_gray_to_rgb():
    gray = make_image(0)[..., 0]
    expected = to_pixels(np.dstack([gray] * 3), CONFIG)
    for image in (gray, gray[..., None], encode_image(gray, "PNG")):
        assert (to_pixels(image, CONFIG) == expected).all()


@pytest.mark.parametrize("stroke_value", [0, 255])
def test_to_pixels_keeps_strokes_on_transparent_background(stroke_value):
    image = np.full((32, 48, 4), stroke_value, np.uint8)
    image[..., 3] = 0
    image[10:14, :, 3] = 255
    pixels = to_pixels(encode_image(image, "PNG"), CONFIG)
    assert (pixels[12, 0, 0], pixels[0, 0, 0]) == (stroke_value, 255 - stroke_value)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_to_pixels_scales_high_bit_depth_ramp(bits, image_format):
    ramp = np.tile(np.arange(256, dtype=np.uint16) << (bits - 8), (8, 1))
    for image in (encode_image(ramp, image_format), ramp, ramp.astype(">u2")):
        assert (to_pixels(image, PreprocessConfig(8, 256, bits))[0, :, 0] == np.arange(256)).all()


def test_to_pixels_uses_configured_bit_depth():
    assert (to_pixels(np.full((32, 48), 160, np.uint16), CONFIG_12_BIT) == 10).all()
    with pytest.raises(
        DgdeployError, match=r"hot\.png: its maximum pixel value is 5000.*bit_depth = 13"
    ):
        to_pixels(save_image("hot.png", np.full((8, 8), 5000, np.uint16)), CONFIG_12_BIT)


def test_to_pixels_reads_12_bit_color_in_16_bit_png():
    rgb = make_image(4, 32, 48)
    lines = b"".join(b"\0" + (row.astype(int) << 4).astype(">u2").tobytes() for row in rgb)
    content = encode_png(48, 32, 16, 2, zlib.compress(lines))
    for image in (content, Image.open(io.BytesIO(content))):
        assert (to_pixels(image, CONFIG_12_BIT) == rgb).all()


@pytest.mark.parametrize("shape", [(40, 40), (400, 1000), (1000, 120)])
def test_to_pixels_crops_region_at_any_resolution(shape):
    frame = np.zeros((*shape, 3), np.uint8)
    frame[: shape[0] // 4, shape[1] // 2 :] = 200
    assert (
        compute_mean_error(to_pixels(frame, PreprocessConfig(8, 8, region=(0.5, 0, 1, 0.25))), 200)
        < 5
    )
    assert (
        compute_mean_error(to_pixels(frame, PreprocessConfig(8, 8, region=(0, 0.25, 1, 1))), 0) < 5
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 1), (2, 3)])
def test_to_pixels_accepts_extreme_shapes(shape):
    for config in (CONFIG, PreprocessConfig(32, 48, region=(0.9, 0.9, 0.95, 1))):
        assert (to_pixels(np.full(shape, 77, np.uint8), config) == 77).all()


MEMORY_LIMIT_SCRIPT = """
import resource, sys
from dgdeploy import DgdeployError
from dgdeploy.runtime.pixels import PreprocessConfig, to_pixels
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]) * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for name in sys.argv[2:]:
    try:
        print(to_pixels(name, PreprocessConfig(224, 224)).mean())
    except DgdeployError as error:
        print(error)
"""


def preprocess_with_memory_limit(mebibytes, *names):
    command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, str(mebibytes), *names]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not process.stderr
    return process.stdout.splitlines()


def test_to_pixels_reads_100_megapixels_without_warning(tmp_path):
    Image.new("L", (12_000, 8_400), 90).save(tmp_path / "large.jpg")
    Image.new("L", (12_000, 8_400), 90).save(tmp_path / "large.png", compress_level=1)
    assert preprocess_with_memory_limit(3000, "large.jpg", "large.png") == ["90.0", "90.0"]


def test_to_pixels_rejects_oversized_file_before_decoding(tmp_path):
    (tmp_path / "over.png").write_bytes(encode_png(14_000, 12_600, 8, 2, b""))
    (tmp_path / "far.png").write_bytes(encode_png(900_000, 900_000, 8, 2, b""))
    with (tmp_path / "video.webp").open("wb") as sparse:
        sparse.truncate(3 * 10**9)
    over, far, video = preprocess_with_memory_limit(500, "over.png", "far.png", "video.webp")
    assert "limit of 175 megapixels" in over
    assert "limit of 175 megapixels" in far
    assert "limit of 2 GB" in video


def test_to_pixels_is_exact_in_a_forked_process():
    expected = to_pixels(make_pattern(501, 333), CONFIG)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (
            pool.apply_async(to_pixels, (make_pattern(501, 333), CONFIG)).get(60) == expected
        ).all()


def test_to_pixels_reports_missing_heic_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DgdeployError, match=r"dgdeploy\[heic\]"):
        to_pixels(b"\0\0\0\x18ftypheic" + bytes(40), CONFIG)


def test_to_pixels_reads_every_real_sample(real_data):
    pytest.importorskip("pillow_heif")
    files = [path for path in real_data.glob("formats/*/*.*") if "LICENSE" not in path.name]
    assert len(files) > 200
    for file in files:
        assert to_pixels(file, CONFIG).shape == (32, 48, 3)


@pytest.mark.parametrize(
    ("reference", "pattern_text", "tolerance"),
    [
        ("exif/Landscape_1.jpg", "exif/*.jpg", 2),
        ("pillow/hopper.png", "pillow/hopper.*", 7),
        ("pillow/hopper.png", "pillow/hopper_orientation_*", 7),
        ("pillow/g4_orientation_1.tif", "pillow/g4_*", 1),
        ("pillow/pil_sample_rgb.jpg", "pillow/pil_sample_*", 7),
        ("pillow/16bit.cropped.tif", "pillow/16bit.*", 0),
        ("pillow/tiff_16bit_RGB_target.png", "pillow/tiff_16bit_RGB[._]*", 0),
        ("pngsuite/basn2c16.png", "pngsuite/bas?2c16.png", 0),
    ],
)
def test_to_pixels_matches_across_encodings_of_real_image(
    real_data, reference, pattern_text, tolerance
):
    pytest.importorskip("pillow_heif")
    expected = to_pixels(real_data / "formats" / reference, CONFIG)
    mean_errors = {
        path.name: compute_mean_error(to_pixels(path, CONFIG), expected)
        for path in real_data.glob(f"formats/{pattern_text}")
    }
    assert len(mean_errors) > 1
    assert max(mean_errors.values()) <= tolerance, mean_errors


def test_to_pixels_orients_real_heic_photo(real_data):
    pillow_heif = pytest.importorskip("pillow_heif")
    path = real_data / "formats/heic/arrow.heic"
    libheif_pixels = np.asarray(pillow_heif.open_heif(path))
    assert libheif_pixels.shape[0] > libheif_pixels.shape[1]
    assert (to_pixels(path, CONFIG) == to_pixels(libheif_pixels, CONFIG)).all()


@pytest.mark.parametrize("seed", range(4))
def test_to_pixels_is_independent_of_opencv(seed, monkeypatch):
    random = np.random.default_rng(seed)
    frame = random.integers(0, 256, (*random.integers(150, 700, 2), 3), np.uint8)[:, 1:]
    config = PreprocessConfig(32, 48)
    real_cv2 = pytest.importorskip("cv2")

    class SubsamplingOpenCv:
        INTER_AREA = 3
        resize = staticmethod(lambda pixels, size, interpolation: pixels[::2, ::2])

    results = []
    for cv2 in (None, real_cv2, SubsamplingOpenCv):
        monkeypatch.setitem(sys.modules, "cv2", cv2)
        results.append(to_pixels(frame, config, "bgr"))
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])
