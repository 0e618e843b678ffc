"""Batch sampling that balances classes and domains, with a limit on repeats."""

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.data.index import DatasetIndex, group_indices_by

SamplingWeights = NDArray[np.float64]

MAX_REPEATS = 16
DOMAINS_PER_BATCH = 4
_FITTING_ITERATION_COUNT = 30


def compute_strata(index: DatasetIndex, by_context: bool) -> IndexArray:
    """Return each image's stratum, which sampling balances and validation averages over.

    A stratum is a class. With `by_context`, if contexts differ from domains, it is a class in one
    context, so that class and context are uncorrelated in a batch.
    """
    if by_context and index.contexts != index.domains:
        pairs: IndexArray = index.context * len(index.classes) + index.label
        return np.unique(pairs, return_inverse=True)[1]
    return index.label


def compute_sampling_weights(index: DatasetIndex, by_context: bool = True) -> SamplingWeights:
    """Return the expected number of times that each image is drawn in an epoch.

    Iterative proportional fitting gives each domain and each class the same total, as far as the
    cap of `MAX_REPEATS` allows. The cap prevents memorizing a very small domain or class.
    """
    weights = np.ones(len(index))
    margins = (index.domain, compute_strata(index, by_context), index.label)
    for _ in range(_FITTING_ITERATION_COUNT):
        for codes in margins:
            weights /= np.bincount(codes, weights)[codes]
            weights = _cap_weights(weights)
    return weights


def compute_class_prior(
    index: DatasetIndex, weights: SamplingWeights, soft_labels: FloatArray | None = None
) -> NDArray[np.float64]:
    """Return each class's expected fraction of a batch that is sampled with `weights`.

    Raises:
        ValueError: If `weights` or `soft_labels` does not have one valid entry per image.
    """
    if weights.shape != (len(index),):
        raise ValueError(f"weights must have shape ({len(index)},), got {weights.shape}.")
    if weights.min() < 0 or not 0 < weights.sum() < np.inf:
        raise ValueError(
            "weights must be non-negative with a finite, positive sum, got the minimum "
            f"{weights.min()} and the sum {weights.sum()}."
        )
    expected_shape = (len(index), len(index.classes))
    if soft_labels is None:
        class_weights = np.bincount(index.label, weights, len(index.classes))
    elif soft_labels.shape == expected_shape:
        class_weights = weights @ soft_labels
    else:
        raise ValueError(f"soft_labels must have shape {expected_shape}, got {soft_labels.shape}.")
    return np.asarray(class_weights / weights.sum(), np.float64)


def _cap_weights(weights: SamplingWeights) -> SamplingWeights:
    """Scale `weights` to a mean of 1, and redistribute any excess over `MAX_REPEATS`."""
    at_cap = np.zeros(len(weights), bool)
    while True:
        uncapped_total = len(weights) - MAX_REPEATS * at_cap.sum()
        scaled = np.where(at_cap, MAX_REPEATS, weights * uncapped_total / weights[~at_cap].sum())
        if scaled.max() <= MAX_REPEATS:
            return scaled
        at_cap = scaled >= MAX_REPEATS


def sample_epoch(
    index: DatasetIndex,
    weights: SamplingWeights,
    step_count: int,
    batch_size: int,
    rng: np.random.Generator,
) -> IndexArray:
    """Return indices into `index`, of shape (`step_count`, `batch_size`).

    A batch holds a few domains in equal blocks, so the contrastive loss always has neighbours
    from an anchor's own domain. Within a domain the classes are interleaved.
    """
    domains = list(group_indices_by(index.domain).values())
    block_count = min(len(domains), DOMAINS_PER_BATCH, max(1, batch_size // 2))
    domain_weights = np.array([weights[indices].sum() for indices in domains])
    block_domains = _sample_systematically(
        domain_weights, np.arange(len(domains)), step_count * block_count, rng
    ).reshape(step_count, block_count)
    sample_domains = block_domains[:, np.arange(batch_size) * block_count // batch_size].ravel()
    epoch_indices = np.empty(len(sample_domains), np.int64)
    for domain, positions in group_indices_by(sample_domains).items():
        indices = rng.permutation(domains[domain])
        epoch_indices[positions] = indices[
            _sample_systematically(weights[indices], index.label[indices], len(positions), rng)
        ]
    return epoch_indices.reshape(step_count, batch_size)


def _sample_systematically(
    weights: SamplingWeights, strata: IndexArray, count: int, rng: np.random.Generator
) -> IndexArray:
    """Draw `count` indices in proportion to `weights`, with the strata evenly interleaved."""
    order = np.argsort(strata, kind="stable")
    cumulative_weights = np.cumsum(weights[order])
    # Systematic sampling: each position is drawn its expected number of times, up to rounding.
    sample_points = (np.arange(count) + rng.random()) / count * cumulative_weights[-1]
    drawn = rng.permutation(
        order[np.searchsorted(cumulative_weights, sample_points).clip(max=len(order) - 1)]
    )
    sort_keys = np.empty(count)
    for positions in group_indices_by(strata[drawn]).values():
        size = len(positions)
        sort_keys[positions] = (np.arange(size) + rng.random(size)) / size
    return drawn[np.argsort(sort_keys)]
