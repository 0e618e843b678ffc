import pytest
import torch
from PIL import Image

from dgdeploy.config.schema import AugmentConfig
from dgdeploy.training.augment import augment_batch, draw_augmentation
from dgdeploy.training.distributed import SINGLE_PROCESS, DistributedContext

DISABLED = {
    "flip": False,
    "crop": 1,
    "rotate": 0,
    "colour": 0,
    "grey": 0,
    "restyle": 0,
    "fourier_mix_probability": 0,
}


@pytest.fixture
def images():
    return torch.randint(256, (64, 16, 24, 3), generator=torch.Generator().manual_seed(0)).byte()


def augment_images(images, shape=(16, 24), seed=0, distributed=SINGLE_PROCESS, **config):
    uniform = draw_augmentation(len(images) * distributed.size, torch.Generator().manual_seed(seed))
    return augment_batch(images, shape, AugmentConfig(**config), uniform, distributed)


def compute_unchanged_mask(output, images):
    return (255 * output - images.permute(0, 3, 1, 2)).abs().amax((1, 2, 3)) < 0.01


def test_augment_batch_is_identity_when_disabled(images):
    assert compute_unchanged_mask(augment_images(images, **DISABLED), images).all()


def test_flip_mirrors_about_half_of_images(images):
    output = augment_images(images, **DISABLED | {"flip": True})
    mirrored = compute_unchanged_mask(output, images.flip(2))
    assert (mirrored ^ compute_unchanged_mask(output, images)).all()
    assert 20 < mirrored.sum() < 44


@pytest.mark.parametrize(
    "key", ["crop", "rotate", "colour", "grey", "restyle", "fourier_mix_probability"]
)
def test_default_transforms_change_only_a_fraction_of_images(images, key):
    output = augment_images(images, **DISABLED | {key: getattr(AugmentConfig(), key)})
    assert 4 <= compute_unchanged_mask(output, images).sum() <= 60


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("pixel_value", [None, 0, 255])
def test_augment_batch_output_is_valid_for_blank_images(images, pixel_value, seed):
    images = images if pixel_value is None else torch.full_like(images, pixel_value)
    output = augment_images(images, (8, 12), seed, restyle=1, colour=1, rotate=180)
    assert output.shape == (64, 3, 8, 12)
    assert 0 <= output.min() <= output.max() <= 1
    assert output.is_contiguous(memory_format=torch.channels_last)


def test_augment_batch_shard_matches_whole_batch(images):
    shard_output = augment_images(
        images[32:], distributed=DistributedContext(rank=1, size=2), fourier_mix_probability=0
    )  # Fourier mixing would need the other process
    torch.testing.assert_close(
        shard_output, augment_images(images, fourier_mix_probability=0)[32:], atol=1e-4, rtol=0
    )


def test_preview_draws_images_with_their_views(dgdeploy, recipe):
    assert dgdeploy("preview", recipe).code == 0
    with Image.open("augment.png") as image:
        assert image.size == (9 * 36 - 4, 6 * 36 - 4)
        assert len({image.crop((36 * i, 0, 36 * i + 32, 32)).tobytes() for i in range(9)}) > 6
