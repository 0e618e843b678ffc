from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dgdeploy.config.schema import DataConfig
from dgdeploy.data.builder import read_index
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.distillation import embedding_cache, teacher
from dgdeploy.training.distillation.embedding_cache import compute_embeddings
from dgdeploy.training.image_cache import ImageCache
from dgdeploy.training.models.backbones import create_backbone
from dgdeploy.utils.filesystem import get_cache_directory
from tests.helpers.images import write_images

CPU = DeviceContext(torch.device("cpu"))


class CountingTeacher(teacher.TeacherModel):
    """Returns each image's maximum color values, and counts the images."""

    feature_count = 3
    device_context = CPU

    def __init__(self, name="first", max_image_count=100):
        self.name = name
        self.max_image_count = max_image_count
        self.image_count = 0

    def describe_identity(self):
        return self.name

    def _run_backbone(self, images):
        if self.image_count >= self.max_image_count:
            raise KeyboardInterrupt
        self.image_count += len(images)
        return images.amax((2, 3))


@pytest.fixture
def index(monkeypatch):
    monkeypatch.setattr(embedding_cache, "SHARD_SIZE", 4)
    write_images("data/x/a", count=10)
    return read_index(DataConfig("data"))


def check_embeddings(model, index, size=8):
    """Assert that the embeddings are correct, and return the number that were computed."""
    images = ImageCache(index, PreprocessConfig(size, size))
    expected = images[np.arange(len(index))].numpy().max((1, 2)) / 255
    np.testing.assert_allclose(compute_embeddings(model, images), expected, rtol=1e-6)
    return model.image_count


def test_compute_embeddings_computes_missing_files_once(index):
    assert check_embeddings(CountingTeacher(), index.select_images(np.array([7, 2, 7, 4]))) == 3
    assert check_embeddings(CountingTeacher(), index) == 7
    assert check_embeddings(CountingTeacher(), index.select_images(np.array([9, 0, 2]))) == 0


def test_compute_embeddings_separates_teachers_and_preprocessing(index):
    check_embeddings(CountingTeacher(), index)
    assert check_embeddings(CountingTeacher("second"), index) == 10
    assert check_embeddings(CountingTeacher(), index, size=16) == 10


def test_compute_embeddings_keeps_finished_shards_after_interrupt(index):
    with pytest.raises(KeyboardInterrupt):
        check_embeddings(CountingTeacher(max_image_count=8), index)
    assert check_embeddings(CountingTeacher(), index) == 2


def test_compute_embeddings_recomputes_damaged_shard(index):
    index = index.select_images(np.arange(8))
    check_embeddings(CountingTeacher(), index)
    path = next(get_cache_directory().rglob("*.npz"))
    path.write_bytes(path.read_bytes()[:100])
    assert check_embeddings(CountingTeacher(), index) == 4


def test_compute_embeddings_reuses_results_of_concurrent_callers(index):
    with ThreadPoolExecutor(2) as pool:
        counts = pool.map(lambda _: check_embeddings(CountingTeacher(), index), range(2))
        assert sorted(counts) == [0, 10]


def test_timm_teacher_identity_depends_on_weights(monkeypatch):
    monkeypatch.setattr(
        teacher, "create_backbone", lambda name, shape, _: create_backbone(name, shape, False)
    )
    identities = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        identities.append(teacher.TimmTeacher("test_resnet", 32, CPU).describe_identity())
    assert identities[0] == identities[1] != identities[2]
