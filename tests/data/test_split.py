"""The split is stratified and stable, and keeps related images together."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dgdeploy import DgdeployError
from dgdeploy.config.schema import DataConfig
from dgdeploy.data.builder import read_split
from dgdeploy.data.image_stats import IMAGE_STATS_DTYPE
from dgdeploy.data.index import DatasetIndex, Sample, group_indices_by
from dgdeploy.data.split import HELD_OUT, TRAIN, VALIDATION, split_index
from tests.helpers.images import add_noise, make_image, save_image, write_images

CONFIG = DataConfig("data")


def make_hashed_index(label, domain, group=None, thumbnails=None):
    """Return an index without files, whose hashes depend only on each image's index."""
    samples = [
        Sample(f"{i}", f"c{class_name}", f"d{domain_name}")
        for i, (class_name, domain_name) in enumerate(zip(label, domain, strict=True))
    ]
    hashes = np.random.default_rng(0).integers(0, 2**64, len(samples), np.uint64)
    image_stats = None
    if thumbnails is not None:
        image_stats = np.zeros(len(samples), IMAGE_STATS_DTYPE)
        image_stats["pixel_hash"] = hashes
        image_stats["thumbnail"] = thumbnails.round().clip(0, 255)
    return DatasetIndex.from_samples(
        Path(), samples, hashes, hashes if group is None else hashes[group], image_stats
    )


def map_by_path(split, values):
    return dict(zip(split.index.paths, values.tolist(), strict=True))


def get_group_sizes(split):
    return np.unique(split.index.group, return_counts=True)[1]


@pytest.mark.parametrize("fraction", [0.1, 0.2, 0.5])
def test_split_keeps_validation_fraction_per_stratum(fraction):
    generator = np.random.default_rng(1)
    index = make_hashed_index(
        generator.choice(3, 30_000, p=[0.1, 0.2, 0.7]), generator.integers(0, 2, 30_000)
    )
    role = split_index(index, DataConfig("", validation=fraction)).role
    for indices in group_indices_by(index.stratum).values():
        assert np.mean(role[indices] == VALIDATION) == pytest.approx(fraction, abs=0.04)


@pytest.mark.parametrize("size", [2, 5, 10])
def test_split_keeps_validation_fraction_with_small_strata(size):
    stratum = np.arange(4000 * size) // size
    role = split_index(make_hashed_index(stratum % 40, stratum // 40), CONFIG).role
    assert np.mean(role == VALIDATION) == pytest.approx(0.2, abs=0.02)


def test_split_is_stable_when_images_are_added():
    label, domain = np.random.default_rng(2).integers(0, 3, (2, 2000))
    before = split_index(make_hashed_index(label[:1000], domain[:1000]), CONFIG).role
    assert (split_index(make_hashed_index(label, domain), CONFIG).role[:1000] == before).all()


@pytest.mark.parametrize("seed", range(10))
def test_split_keeps_groups_and_classes_in_long_tailed_domains(seed):
    generator = np.random.default_rng(seed)
    bursts = np.repeat(np.arange(200), 1 + 600 // np.arange(1, 201))
    burst = np.repeat(np.arange(len(bursts)), generator.integers(1, 6, len(bursts)))
    label = generator.zipf(1.6, len(bursts)).clip(max=60)[burst]
    index = make_hashed_index(label, bursts[burst], burst)
    role = split_index(index, DataConfig("", held_out=("d3", "d150"))).role
    assert ((role == HELD_OUT) == np.isin(bursts[burst], (3, 150))).all()
    assert all(len(set(role[indices])) == 1 for indices in group_indices_by(burst).values())
    assert set(label[role == TRAIN]) == set(label[role != HELD_OUT])
    for indices in group_indices_by(label).values():
        if len(set(burst[indices][role[indices] != HELD_OUT])) > 1:
            assert VALIDATION in role[indices]
    assert np.mean(role[role != HELD_OUT] == VALIDATION) == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize(
    ("held_out", "expected_message"),
    [(("D1",), "Did you mean 'd1'"), (("d0", "d1"), "every domain")],
)
def test_split_rejects_unknown_or_all_domains_held_out(held_out, expected_message):
    with pytest.raises(DgdeployError, match=expected_message):
        split_index(
            make_hashed_index([0, 1] * 4, [0, 0, 1, 1] * 2), DataConfig("", held_out=held_out)
        )


def test_split_rejects_dataset_too_small_to_validate():
    with pytest.raises(DgdeployError, match="No image is left for validation"):
        split_index(make_hashed_index([0, 1], [0, 0]), CONFIG)


def test_split_ignores_file_name_format_and_metadata():
    paths = write_images("data/x/a", "data/x/b", count=20)
    before = read_split(CONFIG)
    for path in paths:
        (exif := Image.Exif())[0x010E] = "tagged"
        Image.open(path).save(path.with_name(f"{99 - int(path.stem)}.tif"), exif=exif)
        path.unlink()
    after = read_split(CONFIG)
    assert [99 - int(Path(path).stem) for path in after.index.paths] == [
        int(Path(path).stem) for path in before.index.paths
    ]
    assert (after.role == before.role).all()


def test_split_merges_groups_with_identical_files():
    write_images(
        *(
            f"data/{domain_name}/{class_name}/{class_name}{clip}"
            for domain_name in "xy"
            for class_name in "ab"
            for clip in range(6)
        ),
        count=2,
    )
    shutil.copy("data/x/a/a0/0.png", "data/x/a/a1/copy.png")
    shutil.copy("data/x/a/a1/1.png", "data/y/b/b2/copy.png")
    split = read_split(DataConfig("data", "domain/class/group", near_duplicates="ignore"))
    group = map_by_path(split, split.index.group)
    assert group["x/a/a0/1.png"] == group["x/a/a1/0.png"] == group["y/b/b2/0.png"]
    assert sorted(get_group_sizes(split)) == [2] * 21 + [8]


COPY_WRITERS = {
    "jpeg": lambda pixels, path: save_image(f"{path}.jpg", pixels, quality=40),
    "smaller": lambda pixels, path: Image.fromarray(pixels).resize((50, 37)).save(f"{path}.png"),
    "brighter": lambda pixels, path: save_image(f"{path}.png", pixels.clip(0, 240) + 15),
    "noisy": lambda pixels, path: save_image(f"{path}.png", add_noise(pixels, 0, 8)),
    "shifted": lambda pixels, path: save_image(f"{path}.png", pixels[2:, 2:]),
}


@pytest.mark.parametrize("copy_type", COPY_WRITERS)
def test_split_groups_near_duplicates_by_default(copy_type):
    Path("data/y/a").mkdir(parents=True)
    write_images("data/x/b")
    for number in range(30):
        save_image(f"data/x/a/{number}.png", pixels := make_image(number, 96, 128))
        COPY_WRITERS[copy_type](pixels, f"data/y/a/{number}")
    split = read_split(CONFIG)
    assert sorted(get_group_sizes(split)) == [1] * 6 + [2] * 30
    role = {path[:-4]: code for path, code in map_by_path(split, split.role).items()}
    assert all(role[f"x/a/{number}"] == role[f"y/a/{number}"] for number in range(30))
    assert get_group_sizes(read_split(DataConfig("data", near_duplicates="ignore"))).max() == 1


def test_split_separates_bursts_with_common_background():
    generator, background = np.random.default_rng(0), make_image(0, 96, 128)
    write_images("data/x/b")
    for burst in range(12):
        frame, (y, x) = background.copy(), (8 + 30 * (burst // 4), 5 + 30 * (burst % 4))
        frame[y : y + 20, x : x + 24] = generator.choice([0, 255])
        for shot in range(4):
            save_image(f"data/x/a/{burst}_{shot}.jpg", add_noise(frame, [burst, shot]), quality=90)
    split = read_split(CONFIG)
    group = map_by_path(split, split.index.group)
    assert all(len({group[f"x/a/{b}_{s}.jpg"] for s in range(4)}) == 1 for b in range(12))
    assert get_group_sizes(split).max() == 4


@pytest.mark.parametrize("count", [12, 300, 3000])
@pytest.mark.parametrize("variation", ["noise", "drifting light", "day and night"])
def test_split_does_not_chain_fixed_camera_images(variation, count):
    generator = np.random.default_rng(3)
    background, light = generator.uniform(60, 190, 64), generator.normal(0, 15, 64)
    amount = {
        "noise": 0,
        "drifting light": generator.random(count),
        "day and night": np.arange(count) % 2,
    }
    thumbnails = (
        background + np.outer(amount[variation], light) + generator.normal(0, 0.7, (count, 64))
    )
    split = split_index(make_hashed_index([0] * count, [0] * count, thumbnails=thumbnails), CONFIG)
    assert get_group_sizes(split).max() <= 4
    assert len(get_group_sizes(split)) >= count * 0.6


def test_split_finds_copies_in_large_class():
    generator = np.random.default_rng(4)
    originals = 128 + generator.normal(0, 10, (2500, 12)) @ generator.normal(0, 1, (12, 64))
    thumbnails = np.concatenate([originals, originals + generator.normal(0, 1.5, originals.shape)])
    group = split_index(
        make_hashed_index([0] * 5000, [0] * 5000, thumbnails=thumbnails), CONFIG
    ).index.group
    assert np.mean(group[:2500] == group[2500:]) > 0.995
    assert len(set(group)) >= 2500


def test_split_of_source_images_ignores_held_out_images(caplog):
    sources = write_images("data/x/a", "data/x/b", count=25)
    write_images("data/z/a", "data/z/b")
    config = DataConfig("data", held_out=("z",))
    before = read_split(config)
    assert not caplog.text
    shutil.copy(sources[0], "data/z/a/copy.png")
    for number, path in enumerate(sources[1:]):
        save_image(
            f"data/z/{path.parent.name}/near{number}.png", add_noise(make_image(str(path)), number)
        )
    after = read_split(config)
    for side in ("train", "validation"):
        assert getattr(after, side).paths == getattr(before, side).paths
        assert (getattr(after, side).group == getattr(before, side).group).all()
    log_text = caplog.text
    assert "held-out images are copies" in log_text
    assert "excludes 50 images" in log_text
    assert sorted(after.held_out.paths) == sorted(before.held_out.paths)
    assert sorted(after.evaluation.paths) == sorted(before.evaluation.paths)


def test_split_does_not_group_synthetic_shapes(shapes):
    split = read_split(DataConfig(str(shapes)))
    assert len(get_group_sizes(split)) >= 0.98 * len(split.index)


def test_split_does_not_group_mnist_digits(real_data):
    with np.load(real_data / "mnist.npz") as mnist:
        digits, label = mnist["x_test"][:, ::2, ::2], mnist["y_test"]
    for number in np.flatnonzero(label < 2):
        save_image(f"data/{label[number]}/{number}.png", digits[number])
    split = read_split(DataConfig("data", "class"))
    assert len(get_group_sizes(split)) >= 0.98 * len(split.index)


GROUP_SIZE_SAMPLERS = {
    "singletons": lambda generator: np.ones(generator.integers(60, 600), int),
    "pairs": lambda generator: np.full(300, 2),
    "bursts": lambda generator: np.full(generator.integers(30, 100), 20),
    "heavy tail": lambda generator: generator.zipf(1.5, 200).clip(max=2000),
    "few clips": lambda generator: generator.integers(200, 1000, 12),
    "clips and singletons": lambda generator: np.array([900, 700, 500] + [1] * 1500),
}


@pytest.mark.parametrize("distribution", GROUP_SIZE_SAMPLERS)
@pytest.mark.parametrize("fraction", [0.1, 0.2, 0.5])
def test_split_keeps_validation_fraction_for_any_group_sizes(distribution, fraction):
    for seed in range(10):
        generator = np.random.default_rng(seed)
        sizes = GROUP_SIZE_SAMPLERS[distribution](generator)
        group = np.repeat(np.arange(len(sizes)), sizes)
        index = make_hashed_index(group % 2, group * 0)
        # Every image has its own hash, and the split merges equal content.
        hashes = generator.integers(0, 2**64, len(index), np.uint64)
        index = replace(index, file_hash=hashes[group], group=hashes)
        role = split_index(index, DataConfig("", validation=fraction)).role

        expected_count = fraction * len(index)
        # Each class validates at least its smallest group.
        minimum_count = sizes[::2].min() + sizes[1::2].min()
        tolerance = max(0.1 * expected_count, sizes.max() / 2, minimum_count - expected_count)
        if distribution == "clips and singletons" and fraction < 0.5:
            tolerance = 0.1 * expected_count
        assert abs((role == VALIDATION).sum() - expected_count) <= tolerance + 1e-6, seed
        assert all(len(set(role[indices])) == 1 for indices in group_indices_by(group).values())
        assert set(index.label[role == TRAIN]) == set(index.label[role == VALIDATION]) == {0, 1}


def test_split_of_independent_images_is_a_threshold_on_their_hashes():
    index = make_hashed_index(*np.random.default_rng(5).integers(0, 3, (2, 6000)))
    expected = index.group / 2.0**64 < 0.2
    assert ((split_index(index, CONFIG).role == VALIDATION) == expected).all()


def test_split_of_bursts_is_stable_when_bursts_are_added():
    group = np.arange(6600) // 20
    before, after = (
        split_index(make_hashed_index(indices % 2, indices * 0, indices), CONFIG).role
        for indices in (group[:6000], group)
    )
    assert np.mean(before == after[:6000]) > 0.97


@pytest.mark.parametrize("transpose", Image.Transpose)
def test_split_groups_mirrored_and_rotated_copies(transpose):
    write_images("data/x/b")
    for number in range(15):
        path = save_image(f"data/x/a/{number}.png", make_image(number, 48, 64))
        Image.open(path).transpose(transpose).save(f"data/x/a/{number + 100}.jpg", quality=75)
    split = read_split(CONFIG)
    group = map_by_path(split, split.index.group)
    assert all(group[f"x/a/{n}.png"] == group[f"x/a/{n + 100}.jpg"] for n in range(15))
    assert len(get_group_sizes(split)) == 21


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("x/a/p_jpg.rf.0a1b2c3d.jpg", "x/a/p_jpg.rf.9f8e7d6c.png", True),
        ("x/a/p_PNG.rf.0a1b2c3d.jpg", "x/a/p.png", True),
        ("x/a/p_jpg.rf.0a1b2c3d_jpg.rf.11223344.jpg", "x/a/p_jpg.rf.9f8e7d6c.jpg", True),
        ("x/a/a_original_p.jpg_0a1b2c3d-0000-4000-8000-0123456789ab.jpg", "x/a/p.jpg", True),
        ("x/a/p_rot15_flipped.png", "x/a/p.jpg", True),
        ("x/a/aug_p.png", "x/a/p.jpg", True),
        ("x/a/p_jpg.rf.0a1b2c3d.jpg", "x/a/p_png.rf.9f8e7d6c.jpg", False),
        ("x/a/p_jpg.rf.0a1b2c3d.jpg", "x/b/p_jpg.rf.9f8e7d6c.jpg", False),
        ("x/a/p_jpg.rf.0a1b2c3d.jpg", "y/a/p_jpg.rf.9f8e7d6c.jpg", False),
        ("x/a/camera_aug_12.png", "x/a/camera_aug_13.png", False),
        ("x/a/p.jpg", "x/a/p.png", False),
    ],
)
def test_split_groups_copies_by_file_name(first, second, expected):
    write_images("data/x/a", "data/x/b", count=3)
    save_image(f"data/{first}")
    save_image(f"data/{second}")
    split = read_split(CONFIG)
    group = map_by_path(split, split.index.group)
    assert (group[first] == group[second]) == expected


def test_split_rejects_held_out_domain_without_a_training_class():
    write_images("data/x/cat", "data/x/dog", "data/z/Katze", "data/z/Hund", count=3)
    with pytest.raises(DgdeployError, match=r"classes: Hund, Katze\. Training classes: cat, dog"):
        read_split(DataConfig("data", held_out=("z",)))


def test_split_rejects_held_out_domain_of_only_copies():
    write_images("data/x/a", "data/x/b", count=3)
    shutil.copytree("data/x", "data/z")
    with pytest.raises(DgdeployError, match="Every held-out image is a copy"):
        read_split(DataConfig("data", held_out=("z",)))
