"""Listing of image directories."""

import os
import unicodedata
from pathlib import Path

import pytest

from dgdeploy import DgdeployError
from dgdeploy.config.schema import DataConfig
from dgdeploy.data import builder
from dgdeploy.data.builder import read_index
from tests.helpers.images import map_labels_by_path, save_image, write_images


def read_directory_index(layout=None, **config):
    return read_index(DataConfig("data", layout, **config))


def list_groups(index):
    paths_by_group = {}
    for path, group in zip(index.paths, index.group.tolist(), strict=True):
        paths_by_group.setdefault(group, set()).add(path)
    return sorted(map(sorted, paths_by_group.values()))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (None, ("y", "x")),
        ("domain/class", ("y", "x")),
        ("class/domain", ("x", "y")),
        (" Class \\ Domain/", ("x", "y")),
        ("class", ("x", "all")),
        ("*/class", ("y", "all")),
    ],
)
def test_layout_assigns_directory_levels(layout, expected):
    save_image("data/x/y/0.png")
    assert map_labels_by_path(read_directory_index(layout)) == {"x/y/0.png": expected}


@pytest.mark.parametrize("layout", ["domain", "class/class", "site/class"])
def test_layout_rejects_invalid_levels(layout):
    save_image("data/x/y/0.png")
    with pytest.raises(DgdeployError, match=f"data.layout = '{layout}'"):
        read_directory_index(layout)


def test_context_defaults_to_domain():
    save_image("data/x/y/red/0.png")
    assert read_directory_index("domain/class/context").contexts == ("red",)
    assert read_directory_index().contexts == ("x",)


def test_domains_use_one_class_list():
    write_images(
        *(f"data/{path}" for path in ("p/a", "p/b", "p/c", "q/b", "q/c", "r/b", "r/c", "r/d")),
        count=1,
    )
    index = read_directory_index()
    assert index.classes == ("a", "b", "c", "d")
    assert all(
        path == f"{domain}/{label}/0.png"
        for path, (label, domain) in map_labels_by_path(index).items()
    )


def test_classes_are_in_natural_order():
    write_images("data/10", "data/1", "data/2", "data/01", count=1)
    assert read_directory_index("class").classes == ("01", "1", "2", "10")


def test_index_ignores_hidden_and_system_files(caplog):
    write_images("data/x/cat", "data/x/dog")
    clean = read_directory_index()
    write_images("data/x/.ipynb_checkpoints", "data/__MACOSX/x", "data/x/cat/@eaDir", "data/runs/a")
    for name in ("x/cat/._0.jpg", "x/Thumbs.db", ".DS_Store", "x/dog/0.xml", "runs/latest"):
        Path("data", name).write_text("not an image")
    Path("data/x/empty").mkdir()
    Path("data/x/cat/loop").symlink_to(Path("data").resolve())
    with_system_files = read_directory_index()
    assert (with_system_files.paths, with_system_files.classes) == (clean.paths, clean.classes)
    assert not caplog.text


def test_index_normalizes_class_names():
    write_images(
        "data/linux/café", f"data/mac/{unicodedata.normalize('NFD', 'café')}", "data/typed/café "
    )
    assert read_directory_index().classes == ("café",)


def test_index_follows_symlinks():
    write_images("elsewhere/cat", "data/x/dog", count=1)
    Path("data/y").symlink_to(Path("elsewhere").resolve())
    assert read_directory_index().domains == ("x", "y")


def test_index_rejects_non_utf8_file_name():
    os.rename(save_image("data/x/y/0.png"), b"data/x/y/caf\xe9.png")  # noqa: PTH104
    with pytest.raises(DgdeployError, match=r"caf\\udce9.png is not UTF-8"):
        read_directory_index()


def test_group_level_is_scoped_to_domain():
    write_images("data/x/cat/clip", "data/x/dog/clip", "data/y/cat/clip", count=1)
    assert list_groups(read_directory_index("domain/class/group")) == [
        ["x/cat/clip/0.png", "x/dog/clip/0.png"],
        ["y/cat/clip/0.png"],
    ]


def test_subdirectories_become_groups_or_warn(caplog):
    write_images(
        *(f"data/x/cat/clip{number}" for number in range(5)),
        "data/x/dog/a",
        "data/x/dog/b",
        count=2,
    )
    assert [len(group) for group in list_groups(read_directory_index())] == [2] * 5 + [1] * 4
    assert "'domain/class/group':\n  x/dog" in caplog.text


@pytest.mark.parametrize("pattern", [r"part\d+", r"(part\d+)_\w+"])
def test_group_pattern_groups_by_file_name(pattern, caplog):
    for name in ("ok/part1_top", "ok/part10_top", "bad/part1_side", "ok/other"):
        save_image(f"data/{name}.png")
    assert list_groups(read_directory_index("class", group_pattern=pattern)) == [
        ["bad/part1_side.png", "ok/part1_top.png"],
        ["ok/other.png"],
        ["ok/part10_top.png"],
    ]
    assert "ok/other.png" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "expected_message"), [("*_1", "not a regular"), ("zz", "matches none")]
)
def test_group_pattern_rejects_invalid_or_unmatched_pattern(pattern, expected_message):
    write_images("data/x/y")
    with pytest.raises(DgdeployError, match=expected_message):
        read_directory_index(group_pattern=pattern)


@pytest.mark.parametrize("limit", ["MAX_IMAGE_COUNT", "MAX_CLASS_COUNT"])
def test_limits_are_checked_before_reading_images(limit, monkeypatch):
    write_images("data/a", "data/b", "data/c", count=1)
    monkeypatch.setattr(builder, limit, 3)
    assert len(read_directory_index("class")) == 3
    save_image("data/d/0.png")
    monkeypatch.delattr(builder, "scan_images")
    with pytest.raises(DgdeployError, match="exceeds the limit of 3"):
        read_directory_index("class")
