from pathlib import Path

import numpy as np
import pytest

from dgdeploy.adaptation.site_split import MIN_LABEL_COUNT_FOR_VALIDATION, build_site_split
from dgdeploy.data.index import DatasetIndex, Sample
from dgdeploy.data.split import EXCLUDED, HELD_OUT, PSEUDO_LABELLED, TRAIN, VALIDATION, Split
from dgdeploy.errors import DgdeployError

MAX_FRAME_COUNT = 10_000


def make_parent_split():
    """Hashes 0 to 99 train, 100 to 119 validate, and 120 to 519 are held out, in pairs."""
    hashes = np.arange(520, dtype=np.uint64)
    samples = [Sample(f"{n}.png", "ab"[n % 2], "lab" if n < 120 else "field") for n in range(520)]
    role = np.repeat(np.array([TRAIN, VALIDATION, HELD_OUT], np.int8), [100, 20, 400])
    return Split(DatasetIndex.from_samples(Path("source"), samples, hashes, hashes // 2), role)


def make_frames(hashes):
    hashes = np.array(hashes, np.uint64)
    samples = [Sample(f"{file_hash}.png", None, "camera") for file_hash in hashes]
    return DatasetIndex.from_samples(Path("frames"), samples, hashes, 1000 + hashes // 2)


@pytest.mark.parametrize("seed", range(20))
def test_site_split_never_scores_what_any_round_trained_on(seed):
    rng = np.random.default_rng(seed)
    split = make_parent_split()
    trained_hashes = set(split.train.file_hash.tolist())
    for _ in range(3):
        frames = make_frames(rng.choice(900, 300, replace=False))
        label_count = rng.choice([0, 20, 280])
        labels = {int(index): "a" for index in rng.choice(300, label_count, replace=False)}
        split = build_site_split(split, frames, labels, MAX_FRAME_COUNT).split
        trained_hashes |= set(split.train.file_hash.tolist())

        trained_pairs = {file_hash // 2 for file_hash in trained_hashes}
        assert trained_pairs.isdisjoint((split.evaluation.file_hash // 2).tolist())
        assert trained_hashes == set(split.train.file_hash.tolist())
        assert len(np.unique(split.index.file_hash)) == len(split.index)
        assert set(range(100, 120)) <= set(split.validation.file_hash.tolist())


def test_site_split_excludes_held_out_near_duplicate_of_frame():
    split = build_site_split(make_parent_split(), make_frames([120]), {}, MAX_FRAME_COUNT).split
    assert split.index.file_hash[split.role == EXCLUDED].tolist() == [121]


def test_site_split_ignores_held_out_labels_of_frames():
    site = build_site_split(make_parent_split(), make_frames([120, 121]), {}, MAX_FRAME_COUNT)
    index = site.split.index.select_images(site.is_site)
    assert site.split.role[site.is_site].tolist() == [PSEUDO_LABELLED] * 2
    assert index.label.tolist() == [0, 0]
    assert index.list_present_domains() == ("camera (adapted)",)
    assert index.get_path(0).resolve() == Path("frames/120.png").resolve()


@pytest.mark.parametrize(
    ("label_count", "expected_count"),
    [(MIN_LABEL_COUNT_FOR_VALIDATION - 2, 0), (MIN_LABEL_COUNT_FOR_VALIDATION, 30)],
)
def test_site_split_reserves_labels_only_if_there_are_enough(label_count, expected_count):
    labels = dict.fromkeys(range(label_count), "b")
    site = build_site_split(make_parent_split(), make_frames(range(600, 900)), labels, 50)
    assert len(site.list_indices(VALIDATION, is_site=True)) == expected_count
    assert len(site.list_indices(TRAIN, is_site=True)) == label_count - expected_count
    assert len(site.list_indices(PSEUDO_LABELLED, is_site=True)) == 50


def test_site_split_keeps_earlier_label_of_unlabelled_frame():
    frames = make_frames([600, 700])
    first = build_site_split(make_parent_split(), frames, {0: "new"}, MAX_FRAME_COUNT).split
    second = build_site_split(first, frames, {}, MAX_FRAME_COUNT).split
    (position,) = np.flatnonzero(second.index.file_hash == 600)
    assert second.role[position] == TRAIN
    assert second.index.classes[second.index.label[position]] == "new"


def test_site_split_rejects_source_images_as_frames():
    with pytest.raises(DgdeployError, match="run's own labelled images"):
        build_site_split(make_parent_split(), make_frames([0, 110]), {}, MAX_FRAME_COUNT)
