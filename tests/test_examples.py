import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from PIL import ExifTags, Image, PngImagePlugin

from dgdeploy import Classifier
from dgdeploy.export.frame_graph import build_frame_model
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.card import CARD_FORMAT_VERSION, Calibration, read_card
from dgdeploy.runtime.frame import FrameConfig
from tests.helpers.browser import EXAMPLE_DIRECTORY, run_browser_example
from tests.helpers.graphs import make_graph, make_tiny_graph, write_model
from tests.helpers.paths import REPOSITORY_ROOT

NATIVE_DIRECTORY = REPOSITORY_ROOT / ".native"
FRAME_SHAPES = [(8, 12), (5, 7), (13, 21), (67, 45), (481, 640)]


def run_process(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True)


def write_color_model(path):
    """Write a model whose classes are the three channels, and that predicts the brightest."""
    kernel = np.eye(16, 3).reshape(16, 3, 1, 1)
    graph = make_graph("features = Conv (x, kernel)", kernel=kernel, head=20 * np.eye(3, 16))
    return write_model(path, graph, classes=("red", "green", "blue"))


def write_frame_file(model, channels="rgb", **card_fields):
    """Add `card_fields` to `model`, and write its frame file and `card.json`."""
    card = replace(read_card(model), **card_fields)
    save_model(onnx.load(model), card, model)
    card = card.with_frame(FrameConfig(size=None, channels=channels))
    path = Path("model.frame.onnx")
    save_model(build_frame_model(onnx.load(model), card), card, path)
    Path("card.json").write_bytes(msgspec.json.encode(card))
    return path


def write_sensitive_model(**options):
    """Write one linear layer over all pixels, which detects a wrong filter or a one-pixel shift."""
    kernel = np.random.default_rng(1).normal(0, 0.1, (16, 3, 8, 12))
    kernel -= kernel.mean(axis=(2, 3), keepdims=True)  # or the mean brightness decides every label
    graph = make_graph("features = Conv (x, kernel)", kernel=kernel)
    return write_model(Path("model.onnx"), graph, **options)


def make_block_image(seed, height, width, channel_count=3):
    blocks = np.random.default_rng(seed).integers(40, 216, (11, 13, channel_count), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def test_camera_example_prints_label_changes(tmp_path):
    cv2 = pytest.importorskip("cv2")
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (64, 48))
    for bgr in [(0, 0, 255)] * 3 + [(255, 0, 0)] * 2:
        video.write(np.full((48, 64, 3), bgr, np.uint8))
    video.release()
    command = (
        sys.executable,
        REPOSITORY_ROOT / "examples/camera.py",
        write_color_model(tmp_path / "model.onnx"),
    )
    process = run_process(*command, "clip.avi")
    assert process.stdout.splitlines() == ["frame 0: red (100%)", "frame 3: blue (100%)"]
    assert run_process(*command, "absent.avi").stderr.endswith("a camera's number, or a video.\n")


@pytest.fixture(scope="module")
def cpp_program(tmp_path_factory):
    if not NATIVE_DIRECTORY.is_dir():
        pytest.skip("needs ONNX Runtime's C++ headers and library: run `make native`")
    program = tmp_path_factory.mktemp("cpp") / "classify"
    process = run_process(
        *(
            "g++",
            "-std=c++17",
            "-Wall",
            "-Wextra",
            "-Werror",
            REPOSITORY_ROOT / "examples/classify.cpp",
        ),
        *(
            "-isystem",
            NATIVE_DIRECTORY / "include",
            "-isystem",
            NATIVE_DIRECTORY / "include/onnxruntime/core/session",
        ),
        *(
            f"-L{NATIVE_DIRECTORY}/lib",
            f"-Wl,-rpath,{NATIVE_DIRECTORY}/lib",
            "-lonnxruntime",
            "-o",
            program,
        ),
    )
    assert process.returncode == 0, process.stderr
    return program


@pytest.mark.parametrize(("region", "channels"), [(None, "rgb"), ((0.1, 0.25, 0.8, 1), "bgr")])
def test_cpp_example_matches_classifier(cpp_program, region, channels):
    model = write_sensitive_model(region=region)
    frame_file = write_frame_file(model, channels, temperature=2.0)
    files = [f"{height}.ppm" for height, _ in FRAME_SHAPES]
    for seed, shape in enumerate(FRAME_SHAPES):
        make_block_image(seed, *shape).save(files[seed])
    lines = run_process(cpp_program, frame_file, *files).stdout.splitlines()
    with Classifier(model) as classifier:
        for line, expected in zip(lines, classifier.predict_many(files), strict=True):
            label, confidence, _ = line.split("\t")
            assert label == expected.label
            assert float(confidence) == pytest.approx(expected.confidence, abs=0.001)


def test_cpp_example_applies_review_margins(cpp_program):
    calibration = Calibration(id="0", site="site", image_count=1, review_margins=(4, 0, 0))
    model = write_color_model(Path("model.onnx"))
    frame_file = write_frame_file(model, temperature=3.0, calibration=calibration)
    colors = [(200, 190, 0), (190, 200, 0), (100, 200, 0), (0, 200, 190)]
    files = [f"{number}.ppm" for number in range(len(colors))]
    for file, color in zip(files, colors, strict=True):
        Image.new("RGB", (12, 8), color).save(file)
    lines = run_process(cpp_program, frame_file, *files).stdout.splitlines()
    assert [line.split("\t")[3] for line in lines] == ["accept", "review", "accept", "accept"]


def test_cpp_example_rejects_other_model_files(cpp_program):
    model = write_model(Path("model.onnx"))
    frame_file = write_frame_file(model)
    newer_card = replace(read_card(frame_file), format=CARD_FORMAT_VERSION + 1)
    save_model(onnx.load(frame_file), newer_card, frame_file)
    onnx.save(make_tiny_graph(), "foreign.onnx")
    for path in (model, frame_file, "foreign.onnx"):
        process = run_process(cpp_program, path, "frame.ppm")
        assert process.returncode == 2
        assert f"{path} is not a frame file of card format {CARD_FORMAT_VERSION}." in process.stderr


def test_cpp_example_rejects_truncated_frame(cpp_program):
    Path("truncated.ppm").write_bytes(b"P6 4 4 255\nabc")
    frame_file = write_frame_file(write_model(Path("model.onnx")))
    process = run_process(cpp_program, frame_file, "truncated.ppm")
    assert (process.returncode, process.stderr) == (2, "Error: truncated.ppm is truncated.\n")


needs_browser = pytest.mark.skipif(
    not (shutil.which("chromium") and (EXAMPLE_DIRECTORY / "node_modules").is_dir()),
    reason="needs chromium, and onnxruntime-web from `make web`",
)


@needs_browser
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_browser_example_matches_classifier(tmp_path, channels):
    classes = ("<b>ant</b>", "bee &amp; <img src=x>", "bleu\nfoncé")
    calibration = Calibration(id="0", site="site", image_count=1, review_margins=(1, 1, 1))
    model = write_sensitive_model(classes=classes, region=(0.1, 0.25, 0.8, 1))
    write_frame_file(model, channels, temperature=2.0, calibration=calibration)
    names = [f"<i>{seed}.png" for seed in range(20)]
    for seed, name in enumerate(names):
        make_block_image(seed, *FRAME_SHAPES[seed % len(FRAME_SHAPES)]).save(name)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_block_image(20, 15, 15).save("rotated.jpg", exif=exif)
    make_block_image(21, 30, 40, channel_count=4).save("transparent.png")
    linear_gamma = PngImagePlugin.PngInfo()
    linear_gamma.add(b"gAMA", (100_000).to_bytes(4, "big"))
    make_block_image(22, 30, 40).save("gamma.png", pnginfo=linear_gamma)
    names += ["rotated.jpg", "transparent.png", "gamma.png"]
    Path("damaged.jpg").write_text("not an image")

    _, (error_row, *rows) = run_browser_example(tmp_path, ["damaged.jpg", *names])

    assert error_row[0] == "damaged.jpg"
    assert "Error" in error_row[1]
    with Classifier(model) as classifier:
        predictions = list(classifier.predict_many(names))
    assert len({prediction.label for prediction in predictions}) > 1
    assert len({prediction.needs_review for prediction in predictions}) > 1
    for row, name, expected in zip(rows, names, predictions, strict=True):
        shown_name, label, confidence, review = row
        assert (shown_name, label, bool(review)) == (name, expected.label, expected.needs_review)
        assert float(confidence.rstrip("%")) == pytest.approx(100 * expected.confidence, abs=0.2)
