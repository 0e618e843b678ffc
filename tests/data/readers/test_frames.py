import random
import shutil
import string
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from dgdeploy.data.readers import video
from dgdeploy.data.readers.frames import read_frame_labels, read_frames
from dgdeploy.data.readers.label_names import LabelMatcher
from dgdeploy.errors import DgdeployError
from dgdeploy.utils.filesystem import get_cache_directory

CLASSES = ("007", "1.10", "-bad", "late_blight", "healthy", "grade_a", "class3", "dog")
PATHS = ["=b.png", "a.png", "x/y/my image 1.png"]


@pytest.fixture
def site():
    generator = np.random.default_rng(0)
    Path("site/x/y").mkdir(parents=True)
    for path in PATHS:
        Image.fromarray(generator.integers(0, 256, (16, 16, 3), np.uint8)).save(f"site/{path}")
    return Path("site")


def write_video(path, frame_count=30, rotation=0):
    """Write 10 frames per second, with a white top left corner and a changing background."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=64, height=32)
        stream.set_display_rotation(rotation)
        for frame_number in range(frame_count):
            pixels = np.full((32, 64, 3), 4 * frame_number, np.uint8)
            pixels[:16, :16] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return Path(path)


def read_labels(frames, text):
    Path("labels.csv").write_bytes(text.encode())
    labels = read_frame_labels(Path("labels.csv"), frames, CLASSES)
    return {frames.paths[index]: name for index, name in labels.items()}


def test_read_frames_skips_unreadable_and_identical_files(site, caplog):
    shutil.copy(site / "a.png", site / "x/copy.png")
    (site / "empty.jpg").touch()
    (site / "damaged.mp4").write_bytes(b"damaged")
    frames = read_frames(site)
    assert (sorted(frames.paths), frames.domains, frames.has_labels) == (PATHS, ("site",), False)
    assert all(text in caplog.text for text in ("2 unreadable files", "empty.jpg", "damaged.mp4"))
    assert read_labels(frames, "path,label\nx/copy.png,dog") == {"a.png": "dog"}


@pytest.mark.parametrize(
    ("text", "domains"),
    [
        ("x/y/my image 1.png\na.png\n", ("list",)),
        ("path\na.png\nx/y/my image 1.png\n", ("list",)),
        ("a.png 1\nx/y/my image 1.png 2\n", ("list",)),
        ("file;label;site\na.png;;n\nx\\y\\my image 1.png;dog;s\n", ("n", "s")),
    ],
)
def test_read_frames_reads_manifests_without_labels(site, text, domains):
    (site / "list.csv").write_text(text)
    frames = read_frames(site / "list.csv")
    assert (sorted(frames.paths), frames.domains, frames.has_labels) == (PATHS[1:], domains, False)


def test_read_frames_rejects_data_without_frames(site):
    Path("empty").mkdir()
    Path("notes.txt").write_text("some notes")
    Path("damaged.mp4").write_bytes(b"damaged")
    for name in ("empty", "notes.txt", "damaged.mp4", "missing"):
        with pytest.raises(DgdeployError, match=name):
            read_frames(Path(name))
    assert not list((get_cache_directory() / "video-frames").iterdir())


def test_read_frames_samples_a_video_once_and_upright(monkeypatch):
    frames = read_frames(write_video("clip.mp4", rotation=-90))
    assert sorted(int(path[-11:-4]) for path in frames.paths) == [0, 5, 10, 15, 20, 25]
    assert (frames.domains, len(set(frames.group))) == (("clip",), 1)
    pixels = np.asarray(Image.open(frames.get_path(0)))
    assert pixels.shape == (64, 32, 3)
    assert pixels[:8, -8:].min() > 230  # a clockwise quarter turn moves the corner to the right
    monkeypatch.setattr(av, "open", None)
    assert read_frames(Path("clip.mp4").rename("renamed.mp4")).paths == frames.paths


def test_read_frames_spreads_the_frame_limit_over_the_video(site, monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAME_COUNT", 3)
    write_video(site / "x/clip.mkv")
    frames = read_frames(site)
    frame_paths = sorted(set(frames.paths) - set(PATHS))
    assert [int(path[-11:-4]) for path in frame_paths] == [0, 10, 20]
    text = f"path,label\n{video.shorten_frame_path(frame_paths[1])},dog"
    assert read_labels(frames, text) == {frame_paths[1]: "dog"}


def test_read_frame_labels_reads_a_file_that_a_spreadsheet_saved(site):
    text = "\ufeffpath;label;number\r\n'=b.png;'-bad;1\r\na.png;7;2\r\ngone.png;;3\r\n;;\r\n"
    assert read_labels(read_frames(site), text) == {"=b.png": "-bad", "a.png": "007"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,", "has no labels"),
        ("a.png,helthy", "line 2: 'helthy' is not a class. Did you mean 'healthy'"),
        ("a.png,dgo", "Did you mean 'dog'"),
        ("a.png,?", "Leave the cell empty"),
        ("gone.png,dog", "line 2: 'gone.png' is not a readable frame"),
        ("a.png,dog\nA.PNG,healthy", "line 3: .* an earlier row"),
    ],
)
def test_read_frame_labels_rejects_invalid_rows(site, rows, message):
    with pytest.raises(DgdeployError, match=message):
        read_labels(read_frames(site), f"path,label\n{rows}\n")


def test_match_label_separates_spellings_from_new_classes():
    matcher = LabelMatcher(CLASSES)
    spellings = {"Late Blight": "late_blight", "1,1": "1.10", "7.0": "007", "new:dogs": "dogs"}
    assert {label: matcher.match_label(label) for label in spellings} == spellings
    for label in ("early_blight", "unhealthy", "grade_b", "class4", "8", "fog", "dogs"):
        assert matcher.match_label(label) == label
    assert matcher.match_label("Early blight") == "early_blight"
    with pytest.raises(DgdeployError, match="any of the classes 07, 007"):
        LabelMatcher(["07", "007"]).match_label("7")


def test_match_label_rejects_any_deletion_or_transposition():
    generator = random.Random(0)
    for _ in range(200):
        name = "".join(generator.sample(string.ascii_lowercase, generator.randint(4, 12)))
        index = generator.randrange(len(name) - 1)
        for replacement in (name[index], name[index + 1] + name[index]):
            with pytest.raises(DgdeployError, match=f"Did you mean '{name}'"):
                LabelMatcher([name]).match_label(name[:index] + replacement + name[index + 2 :])


def test_read_frames_keeps_the_start_of_a_truncated_video():
    content = write_video("clip.avi", frame_count=60).read_bytes()
    Path("clip.avi").write_bytes(content[: len(content) * 2 // 3])
    assert 1 < len(read_frames(Path("clip.avi"))) < 12


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\na.png,ma\xefs\n", "Save it as 'CSV UTF-8'.$"),
        (b"path,number\na.png,1\n", "needs a header with the columns 'path' and 'label'"),
    ],
)
def test_read_frame_labels_names_the_fix_for_an_unreadable_file(site, content, message):
    Path("labels.csv").write_bytes(content)
    with pytest.raises(DgdeployError, match=message):
        read_frame_labels(Path("labels.csv"), read_frames(site), CLASSES)
