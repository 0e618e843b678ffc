"""Sampling and reading of labelled and unlabelled indices."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dgdeploy import DgdeployError
from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.loader import sample_stratified
from dgdeploy.data.readers.site import read_images
from dgdeploy.runtime.pixels import PreprocessConfig
from tests.helpers.images import add_noise, make_image, save_image, write_images
from tests.helpers.indexes import make_index


def test_sample_stratified_balances_domains_of_unlabelled_index():
    index = make_index(range(12), [0] * 9 + [1] * 3).without_labels()
    sample = sample_stratified(index, 6)
    assert np.bincount(sample.domain).tolist() == [3, 3]
    assert (sample.has_labels, sample.classes) == (False, ())
    with pytest.raises(ValueError, match="has no labels"):
        _ = sample.label


def test_unlabelled_index_groups_near_duplicates_and_named_copies():
    write_images("site", count=12)
    save_image("site/noisy.png", add_noise(make_image(str(Path("site/0.png"))), 0))
    save_image("site/1_flipped.png")
    index = read_images(Path("site"), ["cat", "dog"], None, True)
    group = dict(zip(index.paths, index.group.tolist(), strict=True))
    assert not index.has_labels
    assert (group["noisy.png"], group["1_flipped.png"]) == (group["0.png"], group["1.png"])
    assert len(set(group.values())) == 12


def test_image_source_rejects_modified_and_missing_files():
    write_images("site", count=2)
    index = read_images(Path("site"), [], None, False)
    source = ImageSource.from_index(index, PreprocessConfig(32, 32))
    assert np.array_equal(source.read(0), make_image(str(index.get_path(0))))
    shutil.copy(index.get_path(1), index.get_path(0))
    with pytest.raises(DgdeployError, match=r"has changed.*--data"):
        source.read(0)
    index.get_path(1).unlink()
    with pytest.raises(DgdeployError, match=r"Cannot read.*--data"):
        source.read(1)
