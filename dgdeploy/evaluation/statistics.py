"""Statistical tests on paired predictions: a reference's and a model's, on the same images."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from dgdeploy.array_types import HashArray

ALPHA = 0.05
"""The significance level of the one-sided tests and bounds."""
_CRITICAL_Z = float(special.ndtri(1 - ALPHA))
_CONTINUITY_CORRECTION = 0.5
_MAX_ESTIMATED_IMAGE_COUNT = 1_000_000
_SAMPLE_GROWTH_FACTOR = 1.05


@dataclass(frozen=True, kw_only=True)
class PairedCounts:
    """The correct predictions that a model lost and gained relative to its reference."""

    image_count: int
    lost_count: int
    gained_count: int
    effective_sample_size: float
    """Kish's effective sample size. Without groups, `image_count`."""
    worse_group_count: int
    """The number of groups with a net loss. Without groups, `lost_count`."""
    better_group_count: int
    """The number of groups with a net gain. Without groups, `gained_count`."""
    cluster_p_value: float = 1.0
    """The p-value of the cluster-robust t-test, which uses the size of each group's drop."""

    @classmethod
    def from_correctness(
        cls, was_correct: NDArray[np.bool_], is_correct: NDArray[np.bool_], groups: HashArray
    ) -> "PairedCounts":
        """Count the changes, assuming that the images of a group are perfectly correlated.

        Args:
            was_correct: Whether the reference classifies each image correctly.
            is_correct: Whether the model does.
            groups: The group hash of each image.
        """
        return cls.from_losses(was_correct.astype(int) - is_correct, groups)

    @classmethod
    def from_losses(cls, losses: NDArray[Any], groups: HashArray) -> "PairedCounts":
        """Count `losses`, which holds 1 for a lost image, -1 for a gained one and otherwise 0."""
        _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        net_losses = np.bincount(group_indices, losses)
        return cls(
            image_count=len(losses),
            lost_count=int((losses > 0).sum()),
            gained_count=int((losses < 0).sum()),
            effective_sample_size=len(losses) ** 2 / float(np.square(group_sizes).sum()),
            worse_group_count=int((net_losses > 0).sum()),
            better_group_count=int((net_losses < 0).sum()),
            cluster_p_value=_compute_cluster_p_value(net_losses, group_sizes),
        )

    @classmethod
    def from_independent_images(
        cls, image_count: int, lost_count: int, gained_count: int
    ) -> "PairedCounts":
        """Return the counts of a sample in which every image is its own group."""
        return cls(
            image_count=image_count,
            lost_count=lost_count,
            gained_count=gained_count,
            effective_sample_size=image_count,
            worse_group_count=lost_count,
            better_group_count=gained_count,
        )

    @property
    def accuracy_drop(self) -> float:
        """The reference's accuracy minus the model's."""
        return (self.lost_count - self.gained_count) / self.image_count

    def compute_drop_bound(self, scale: float = 1) -> float:
        """Return the 95% upper bound on the drop, with every count multiplied by `scale`."""
        sample_size = self.effective_sample_size * scale
        return compute_tango_bound(
            sample_size * self.lost_count / self.image_count,
            sample_size * self.gained_count / self.image_count,
            sample_size,
        )

    def compute_p_value(self, scale: float = 1) -> float:
        """Return the one-sided p-value of the drop, with every count multiplied by `scale`.

        The sign test on groups cannot reach 5% with fewer than 5 groups, so the cluster-robust
        t-test also counts, though never for more than independent images would. Without groups,
        the result is McNemar's exact test.
        """
        group_p_value = _compute_sign_p_value(
            self.worse_group_count * scale, self.better_group_count * scale
        )
        image_p_value = _compute_sign_p_value(self.lost_count * scale, self.gained_count * scale)
        return min(group_p_value, max(self.cluster_p_value, image_p_value))

    def ignore_groups(self) -> "PairedCounts":
        """Return the same counts with every image treated as independent."""
        return self.from_independent_images(self.image_count, self.lost_count, self.gained_count)

    def is_testable(self) -> bool:
        """Return whether enough images and groups changed for the p-value to reach `ALPHA`."""
        min_p_value = 0.5 ** (self.lost_count + self.gained_count)
        return min_p_value <= ALPHA and self.worse_group_count + self.better_group_count > 1

    def estimate_required_image_count(self, tolerance: float) -> int | None:
        """Return the sample size at which these rates pass or fail, or None if over a million."""
        scale = 1.0
        while True:
            scale *= _SAMPLE_GROWTH_FACTOR
            image_count = math.ceil(self.image_count * scale)
            if image_count > _MAX_ESTIMATED_IMAGE_COUNT:
                return None
            would_fail = self.accuracy_drop > tolerance and self.compute_p_value(scale) <= ALPHA
            if would_fail or self.compute_drop_bound(scale) <= tolerance:
                return image_count


def _compute_sign_p_value(worse_count: float, better_count: float) -> float:
    if worse_count == 0:
        return 1.0
    return float(special.betainc(worse_count, better_count + 1, 0.5))


def _compute_cluster_p_value(net_losses: NDArray[Any], group_sizes: NDArray[Any]) -> float:
    """Test the drop with its delete-one-group jackknife variance, which suits unequal groups."""
    group_count = len(group_sizes)
    image_count = group_sizes.sum()
    net_loss = net_losses.sum()
    if group_count < 2 or net_loss <= 0:
        return 1.0
    drop = net_loss / image_count
    jackknife_drops = (net_loss - net_losses) / (image_count - group_sizes)
    variance = (group_count - 1) * np.square(jackknife_drops - drop).mean()
    if variance == 0:
        return 0.0
    return float(special.stdtr(group_count - 1, -drop / math.sqrt(variance)))


def compute_tango_bound(lost_count: float, gained_count: float, sample_size: float) -> float:
    """Return Tango's (1998) one-sided 95% score bound on a difference of paired proportions.

    Counts are discrete, so the uncorrected bound covers as little as 92% where few predictions
    change. The usual continuity correction, of half an image, restores the 95%.
    """
    net_loss = lost_count - gained_count

    def compute_score_excess(drop: float) -> float:
        # The maximum-likelihood rate of gains, given `drop`, is the root of a quadratic.
        linear_term = (2 * sample_size - net_loss) * drop - lost_count - gained_count
        discriminant = linear_term**2 + 8 * sample_size * gained_count * drop * (1 - drop)
        gain_rate = (math.sqrt(max(0.0, discriminant)) - linear_term) / (4 * sample_size)
        deviation = math.sqrt(max(0.0, sample_size * (2 * gain_rate + drop * (1 - drop))))
        return sample_size * drop - (net_loss + _CONTINUITY_CORRECTION) - _CRITICAL_Z * deviation

    if compute_score_excess(1) <= 0:
        return 1.0
    return float(optimize.brentq(compute_score_excess, net_loss / sample_size, 1))


def apply_holm_correction(tests: list[PairedCounts]) -> list[bool]:
    """Return whether each drop is significant at a family-wise error rate of `ALPHA` (Holm).

    A test with too few changes to reach `ALPHA` in either direction is excluded from the
    correction, so that many unchanged classes do not reduce the power for one broken domain.
    """
    p_values = {
        index: counts.compute_p_value()
        for index, counts in enumerate(tests)
        if counts.is_testable()
    }
    is_significant = [False] * len(tests)
    for rank, index in enumerate(sorted(p_values, key=lambda index: p_values[index])):
        if p_values[index] > ALPHA / (len(p_values) - rank):
            break
        is_significant[index] = True
    return is_significant
