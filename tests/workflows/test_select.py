import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dgdeploy import workflows
from dgdeploy.artifacts.run import Run
from dgdeploy.config.schema import AdaptConfig
from dgdeploy.data.index import format_adapted_domain
from dgdeploy.data.readers.frames import read_frame_labels, read_frames
from dgdeploy.data.split import HELD_OUT, PSEUDO_LABELLED, TRAIN, Split
from dgdeploy.errors import DgdeployError
from dgdeploy.workflows import _select
from tests.data.readers.test_frames import write_video
from tests.helpers.paths import REPOSITORY_ROOT

STORED_RUNS = REPOSITORY_ROOT / "tests/stored/v1-runs"
RUN = STORED_RUNS / "finished"


class PixelTeacher(_select.TeacherModel):
    feature_count = 48

    def __init__(self, backbone_name, size, device_context):
        self.device_context = device_context

    def describe_identity(self):
        return "pixels"

    def _run_backbone(self, images):
        return images[:, :, ::4, ::4][:, :, :4, :4].flatten(1) - 0.5


@pytest.fixture(autouse=True)
def site(monkeypatch):
    """Four scenes of three similar frames each."""
    monkeypatch.setattr(_select, "TimmTeacher", PixelTeacher)
    generator = np.random.default_rng(0)
    Path("site").mkdir()
    for scene in ("=a", " b", "c&amp;", "é,"):
        background = generator.integers(0, 150, (4, 4, 3))
        for number in range(3):
            pixels = (background + generator.integers(0, 100, (4, 4, 3))).astype(np.uint8)
            Image.fromarray(pixels).resize((32, 32)).save(f"site/{scene}{number}.png")
    return Path("site")


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def fill_labels(path, label):
    header, *rows = read_rows(path)
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *([row[0], label] for row in rows)])


def test_select_writes_a_label_file_that_reads_back(dgdeploy, site):
    result = dgdeploy("select", RUN, "--data", site, "--count", 20, "--json")
    assert "only 12 images" in result.err
    paths = json.loads(result.out)["images"]
    assert len({path[:-5] for path in paths[:4]}) == 4  # each scene, before a second frame of any
    header, *rows = read_rows("labels.csv")
    assert header[:2] == ["path", "label"]
    assert not any(row[1] or row[0].startswith("=") for row in rows)
    page = Path("labels.sheet.html").read_text(encoding="utf-8")
    assert re.findall(r'<span title="(.*?)">', page) == [p.replace("&", "&amp;") for p in paths]
    assert page.count("Model's suggestion: ") == 12
    assert workflows.select(RUN, data=site).images == paths
    fill_labels("labels.csv", "Red")
    frames = read_frames(site)
    labels = read_frame_labels(Path("labels.csv"), frames, ("blue", "red"))
    assert {frames.paths[index]: name for index, name in labels.items()} == dict.fromkeys(
        paths, "red"
    )


def test_select_extends_an_earlier_round(site):
    expected = workflows.select(RUN, data=site, count=7).images
    workflows.select(RUN, data=site, count=3)
    fill_labels("labels.csv", "new:reds")
    result = workflows.select(RUN, data=site, count=4, out="more.csv", extend="labels.csv")
    assert result.images == expected[3:]
    assert [row[1] for row in read_rows("more.csv")[1:]] == ["new:reds"] * 3 + [""] * 4
    assert re.findall(r"<b>(\d+)</b>", result.sheet.read_text("utf-8")) == ["4", "5", "6", "7"]


@pytest.mark.parametrize(
    "content", [b"path,label\na.png,red\n", b"path,label,number\na.png,,red\n", b"\xff notes"]
)
def test_select_keeps_an_existing_file(site, content):
    Path("labels.csv").write_bytes(content)
    with pytest.raises(DgdeployError, match="Choose another --out"):
        workflows.select(RUN, data=site)
    assert Path("labels.csv").read_bytes() == content


def test_select_skips_images_with_a_persons_label(monkeypatch):
    split = Run.open_directory(RUN).load_split(STORED_RUNS / "images")
    site_indices = np.flatnonzero(split.role == HELD_OUT)
    role, domain = split.role.copy(), split.index.domain.copy()
    role[site_indices[:2]] = TRAIN
    role[site_indices[2:4]] = PSEUDO_LABELLED
    domain[site_indices[:4]] = len(split.index.domains)
    domains = (*split.index.domains, format_adapted_domain("night"))
    adapted = Split(replace(split.index, domains=domains, domain=domain), role)
    monkeypatch.setattr(Run, "load_split", lambda _: adapted)
    monkeypatch.setattr("dgdeploy.adaptation.label_selection._MAX_SIMILARITY", 2)
    monkeypatch.setattr(_select, "cluster_near_duplicates", lambda index: index.pixel_hash)
    result = workflows.select(RUN, data=STORED_RUNS / "images", teacher="parent")
    assert set(result.images) == {split.index.paths[index] for index in site_indices[2:]}
    assert re.findall(r'alt="([a-z]+)"', result.sheet.read_text("utf-8")) == ["blue", "red"]
    shutil.copytree(STORED_RUNS / "images/day", "day")
    with pytest.raises(DgdeployError, match="No frame of day is left"):
        workflows.select(RUN, data="day")


def test_select_embeds_the_frames_with_the_lowest_hashes(site, monkeypatch):
    monkeypatch.setattr(_select, "AdaptConfig", lambda run: AdaptConfig(run, max_frames=5))
    frames = read_frames(site)
    expected = frames.select_images(np.argsort(frames.file_hash)[:5]).paths
    assert sorted(workflows.select(RUN, data=site).images) == sorted(expected)


def test_select_lists_several_frames_of_one_video():
    result = workflows.select(RUN, data=write_video("clip.mp4", frame_count=60), count=2)
    assert len(result.images) == 2
    assert all(re.fullmatch(r"clip-\w{16}/frame-\d{7}\.jpg", path) for path in result.images)


def test_select_lists_one_of_two_near_duplicates(site):
    Image.open(site / "=a0.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(site / "copy.png")
    paths = workflows.select(RUN, data=site).images
    assert len(paths) == 12
    assert ("copy.png" in paths) != ("=a0.png" in paths)
