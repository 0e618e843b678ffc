"""Images with more than 8 bits in each sample, where the depth is known and where it is not."""

import struct
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest

from dgdeploy import Classifier, DgdeployError, ImageError
from dgdeploy.runtime.pixels import (
    PreprocessConfig,
    discard_unconfirmed_depth,
    set_bit_depth,
    to_pixels,
)
from tests.helpers.graphs import make_frames, write_model
from tests.helpers.images import make_image, save_image

RGB = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
SAMPLES_12_BIT = RGB.astype(np.uint16) << 4 | 8
SAMPLES_16_BIT = np.random.default_rng(1).integers(0, 65536, (8, 12, 3), np.uint16)


def read_pixels(image, bit_depth):
    return to_pixels(image, PreprocessConfig(8, 12, bit_depth))


def encode_png(samples, significant_bits=None):
    height, width, channel_count = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0)]
    if significant_bits:
        chunks.append(b"sBIT" + bytes([significant_bits] * channel_count))
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def encode_pnm(samples, maxval):
    magic = b"P6" if samples.shape[2] == 3 else b"P5"
    return b"%s 12 8 %d\n" % (magic, maxval) + samples.astype(">u2").tobytes()


def add_alpha(samples, alpha):
    return np.dstack([samples, np.full(samples.shape[:2], alpha, np.uint16)])


@pytest.mark.parametrize("channel_count", [1, 3])
def test_to_pixels_applies_the_model_depth_to_every_container(channel_count):
    samples, expected = SAMPLES_12_BIT[..., :channel_count], RGB[..., :channel_count]
    images = [encode_pnm(samples, 65535), encode_png(samples), samples]
    images += [encode_png(add_alpha(samples, alpha)) for alpha in (4095, 65535)]
    if channel_count == 3:
        images.append(add_alpha(samples, 65535))
        images.append(b"P3 12 8 65535\n" + " ".join(map(str, samples.flat)).encode())
    for image in images:
        assert (read_pixels(image, 12) == expected).all()
        with pytest.raises(ImageError, match="bit_depth=12"):
            read_pixels(image, None)


@pytest.mark.parametrize("bit_depth", [None, 10, 12, 16])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_to_pixels_prefers_the_depth_that_a_file_declares(bit_depth, channel_count):
    samples, expected = SAMPLES_12_BIT[..., :channel_count], RGB[..., :channel_count]
    images = [encode_pnm(samples, 4095), encode_png(samples, 12), encode_png(samples << 4, 12)]
    for image in images:
        assert np.abs(read_pixels(image, bit_depth).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("bit_depth", [None, 12, 16])
def test_to_pixels_keeps_full_range_ppm_and_rgba(bit_depth):
    ppm, rgba = encode_pnm(SAMPLES_16_BIT, 65535), encode_png(add_alpha(SAMPLES_16_BIT, 65535))
    assert (read_pixels(ppm, bit_depth) == np.rint(SAMPLES_16_BIT / 257)).all()
    assert (read_pixels(rgba, bit_depth) == SAMPLES_16_BIT >> 8).all()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_to_pixels_reads_12_bit_rgba_that_opencv_writes(suffix):
    cv2 = pytest.importorskip("cv2")
    _, content = cv2.imencode(suffix, add_alpha(SAMPLES_12_BIT[..., ::-1], 65535))
    assert (read_pixels(content.tobytes(), 12) == RGB).all()


@pytest.mark.parametrize("bit_depth", [None, 12, 16])
def test_to_pixels_reads_a_packed_12_bit_tiff(bit_depth):
    gray = SAMPLES_12_BIT[..., 0]
    content = int("".join(f"{value:012b}" for value in gray.flat), 2).to_bytes(144, "big")
    # Width, height, BitsPerSample, BlackIsZero, and the strip's offset and size.
    tags = {256: 12, 257: 8, 258: 12, 262: 1, 273: 8, 279: len(content)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(content))
    tiff = header + content + struct.pack("<H", len(tags)) + entries + bytes(4)
    assert (read_pixels(tiff, bit_depth) == RGB[..., :1]).all()


def test_check_rejects_held_out_images_of_unknown_depth(dgdeploy):
    for index in range(20):
        save_image(f"data/day/{index % 2}/{index}.png", make_image(index))
    save_image("data/night/0/0.png", SAMPLES_12_BIT[..., 0])
    Path("recipe.toml").write_text(
        '[data]\nroot = "data"\nlayout = "domain/class"\nheld_out = ["night"]\n'
    )
    code, out, err = dgdeploy("check", "recipe.toml")
    assert code != 0
    assert "data.bit_depth" in out + err
    assert dgdeploy("check", "recipe.toml", "--set", "data.bit_depth=12")[0] == 0


def test_classifier_needs_bit_depth_if_the_card_has_an_unconfirmed_16():
    path, frame = write_model(Path("model.onnx")), make_frames(1)[0]
    with Classifier(path) as classifier, Classifier(path, bit_depth=12) as classifier_12_bit:
        expected = classifier.embed(frame)
        with pytest.raises(ImageError, match="bit_depth"):
            classifier.predict(frame.astype(np.uint16) << 4)
        assert (classifier_12_bit.embed(frame.astype(np.uint16) << 4) == expected).all()
        assert (
            classifier.embed(SAMPLES_16_BIT) == classifier.embed(read_pixels(SAMPLES_16_BIT, 16))
        ).all()
    with pytest.raises(DgdeployError, match="from 8 to 16, got 32"):
        Classifier(path, bit_depth=32)


@pytest.mark.parametrize("bit_depth", [None, 12, 16])
def test_set_bit_depth_survives_serialization(bit_depth):
    content = msgspec.json.encode(set_bit_depth(PreprocessConfig(8, 8), bit_depth))
    preprocess_config = msgspec.json.decode(content, type=PreprocessConfig)
    assert discard_unconfirmed_depth(preprocess_config).bit_depth == bit_depth
