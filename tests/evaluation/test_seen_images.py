import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from PIL import Image

from dgdeploy import DgdeployError
from dgdeploy.artifacts.bundle import Bundle
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.seen_hashes import SeenHashes
from dgdeploy.data.index import format_adapted_domain
from dgdeploy.data.readers.site import read_labelled
from dgdeploy.data.split import EXCLUDED, HELD_OUT, PSEUDO_LABELLED, TRAIN, VALIDATION, Split
from dgdeploy.evaluation.seen_images import exclude_seen_images, find_seen_hashes
from dgdeploy.evaluation.site import contains_evaluation_images
from dgdeploy.runtime.card import read_card
from tests.helpers.graphs import write_model
from tests.helpers.images import add_noise, save_image, write_images
from tests.helpers.paths import STORED_DIRECTORY

STORED_RUN = STORED_DIRECTORY / "v1-runs/finished"
ROLE_BY_DOMAIN = {
    "lab": TRAIN,
    "check": VALIDATION,
    "copies": EXCLUDED,
    "field": HELD_OUT,
    format_adapted_domain("field"): PSEUDO_LABELLED,
}


@pytest.fixture
def seen_hashes():
    write_images(*(f"data/{domain}/ant" for domain in ROLE_BY_DOMAIN), count=4)
    index = read_labelled(Path("data"), "domain/class")
    roles = np.array([ROLE_BY_DOMAIN[name] for name in index.domains], np.int8)
    return SeenHashes.from_split(Split(index, roles[index.domain]))


def exclude_from_directory(directory, seen_hashes):
    index = read_labelled(Path(directory), "*/class")
    return exclude_seen_images(index, {Path("model.onnx"): seen_hashes})


def test_exclude_seen_images_matches_renamed_and_reencoded_copies(seen_hashes):
    for path in Path("data").rglob("*.png"):
        save_image(Path("site", *path.parts[1:]).with_suffix(".bmp"), np.asarray(Image.open(path)))
    shutil.rmtree("site/copies")
    shutil.copytree("data/copies", "site/renamed")
    near_duplicate = add_noise(np.asarray(Image.open("data/lab/ant/0.png")), seed=0)
    save_image("site/field/ant/near_duplicate.png", near_duplicate)
    unseen = exclude_from_directory("site", seen_hashes)
    assert (unseen.trained_count, unseen.adapted_count) == (9, 4)
    domains = np.array([path.partition("/")[0] for path in unseen.index.paths])
    assert list(domains[unseen.is_validation]) == ["check"] * 4
    assert list(domains[~unseen.is_validation]) == ["field"] * 4


def test_exclude_seen_images_ignores_equal_directory_and_group_names():
    write_images(*(f"{root}/lab/ant/clip{number}" for root in "ab" for number in range(5)), count=2)
    index = read_labelled(Path("a"), "*/class")
    seen_hashes = SeenHashes.from_split(Split(index, np.full(len(index), TRAIN, np.int8)))
    assert len(exclude_from_directory("b", seen_hashes).index) == 10
    with pytest.raises(DgdeployError, match="All 10 images"):
        exclude_from_directory("a", seen_hashes)


def test_find_seen_hashes_reads_adapted_frames_from_a_lone_file(seen_hashes):
    card = read_card(write_model(Path("model.onnx")))
    provenance = structs.replace(card.provenance, adapted_hashes=seen_hashes.adapted)
    found = find_seen_hashes(Path("model.onnx"), structs.replace(card, provenance=provenance))
    unseen = exclude_from_directory("data", found)
    assert (unseen.trained_count, unseen.adapted_count) == (0, 4)
    assert "was not found" in unseen.notes[0]


def test_find_seen_hashes_reads_a_bundle_without_its_run():
    run = Run.open_directory(STORED_RUN)
    Path("bundle").mkdir()
    model_path = Bundle.create_in_directory(Path("bundle"), run, [run.model()], False, None).model()
    found = find_seen_hashes(model_path, read_card(model_path))
    assert found == SeenHashes.from_split(run.load_split())
    assert found.trained


def test_contains_evaluation_images_rejects_other_data_in_the_image_directory(monkeypatch):
    run = Run.open_directory(STORED_RUN)
    images = shutil.copytree(STORED_DIRECTORY / "v1-runs/images", Path("images"))
    (images / "site.csv").write_text("path,label\n")
    assert contains_evaluation_images(images, run)
    assert not contains_evaluation_images(images / "site.csv", run)

    Path("site").mkdir()
    index = run.load_evaluation_index("site")
    index = replace(index, paths=[f"../images/{path}" for path in index.paths])
    monkeypatch.setattr(Run, "load_evaluation_index", lambda *_: index)
    assert not contains_evaluation_images(Path("site"), run)
