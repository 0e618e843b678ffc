from dataclasses import replace

import numpy as np
import pytest

from dgdeploy.training.sampler import (
    DOMAINS_PER_BATCH,
    MAX_REPEATS,
    compute_sampling_weights,
    sample_epoch,
)
from tests.helpers.indexes import make_index


def sample_batches(index, seed=0, batch_size=48):
    steps = -(-len(index) // batch_size)
    return sample_epoch(
        index, compute_sampling_weights(index), steps, batch_size, np.random.default_rng(seed)
    )


@pytest.mark.parametrize("seed", range(5))
def test_sample_epoch_balances_domains_and_classes_in_every_batch(seed):
    rng = np.random.default_rng(seed)
    label = rng.choice(4, 3000, p=[0.55, 0.25, 0.12, 0.08])
    index = make_index(label, rng.choice(3, 3000, p=[0.7, 0.2, 0.1]))
    batches = sample_batches(index, seed)
    domains = np.array([np.bincount(index.domain[indices], minlength=3) for indices in batches])
    classes = np.array([np.bincount(index.label[indices], minlength=4) for indices in batches])
    assert (domains == 16).all()
    assert abs(classes - 12).max() <= 5
    assert abs(classes.mean(0) - 12).max() < 0.5


def test_sample_epoch_draws_balanced_data_once():
    index = make_index(np.arange(960) % 4, np.arange(960) % 3)
    assert sorted(sample_batches(index).ravel()) == list(range(960))


def test_sample_epoch_repeats_rare_class_up_to_cap():
    index = make_index([0] * 4790 + [1] * 10, [0] * 4800)
    repeats = np.bincount(sample_batches(index).ravel(), minlength=4800)[-10:]
    assert abs(repeats - MAX_REPEATS).max() <= 1


def test_sample_epoch_balances_200_long_tailed_domains():
    rng = np.random.default_rng(0)
    domain = np.repeat(np.arange(200), 2 + 3000 // np.arange(1, 201))
    index = make_index(rng.integers(0, 5, len(domain)), domain)
    batches = sample_batches(index)
    assert {len(set(index.domain[indices])) for indices in batches} <= {DOMAINS_PER_BATCH, 3}
    draw_counts = np.bincount(index.domain[batches.ravel()], minlength=200)
    assert (
        0.7 * draw_counts.mean() < draw_counts.min() <= draw_counts.max() < 1.3 * draw_counts.mean()
    )


@pytest.mark.parametrize("batch_size", [2, 7, 48])
def test_sample_epoch_fills_batch_from_small_domain(batch_size):
    index = make_index([0, 1, 0, 1, 0], "aaaab")
    batches = sample_batches(index, batch_size=batch_size)
    assert batches.shape[1] == batch_size
    assert set(index.domain[batches.ravel()]) == {0, 1}


def test_sample_epoch_decorrelates_context_and_class():
    label = np.arange(4800) % 2
    context = label ^ (np.random.default_rng(0).random(4800) < 0.1)
    index = replace(make_index(label, [0] * 4800), contexts=("green", "red"), context=context)
    indices = sample_batches(index).ravel()
    assert np.mean(label[indices] == context[indices]) == pytest.approx(0.5, abs=0.01)
