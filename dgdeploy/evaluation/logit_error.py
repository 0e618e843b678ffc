"""Numerical comparison of logits. It needs no labels and no minimum sample size."""

from dataclasses import dataclass

import numpy as np

from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.runtime.card import Precision

LOGIT_RELATIVE_TOLERANCE = 0.001
"""Errors up to this fraction of the range of the reference logits count as rounding."""
_CHUNK_SIZE = 4096  # images; limits the size of temporary arrays
_MIN_LOGIT_RANGE = 1e-12


@dataclass(frozen=True)
class LogitComparison:
    """The numerical comparison of logits on one subset of the images."""

    max_error: float | None = None
    """The maximum relative error. None if logits were not compared or are not finite."""
    defect: str | None = None
    """A clause that describes why the logits fail, if they do."""

    @property
    def is_within_rounding(self) -> bool:
        """Whether `max_error` is at most `LOGIT_RELATIVE_TOLERANCE`."""
        return self.max_error is not None and self.max_error <= LOGIT_RELATIVE_TOLERANCE


def measure_logit_errors(
    reference_logits: FloatArray,
    logits: FloatArray,
    subsets: dict[str, IndexArray],
    precision: Precision,
) -> dict[str, LogitComparison]:
    """Compare `logits` with `reference_logits` on each subset.

    Args:
        reference_logits: The reference's logits, images by classes.
        logits: The model file's logits, of the same shape.
        subsets: The image indices of each subset, by name.
        precision: The file's precision. An fp32 file may differ only by rounding.

    Returns:
        The comparison on each subset.
    """
    errors = _compute_relative_errors(reference_logits, logits)
    comparisons = {}
    for name, indices in subsets.items():
        non_finite_count = int((~np.isfinite(errors[indices])).sum())
        if non_finite_count:
            comparisons[name] = LogitComparison(defect=f"{non_finite_count} outputs are not finite")
            continue
        max_error = float(errors[indices].max())
        defect = None
        if max_error > LOGIT_RELATIVE_TOLERANCE:
            if _is_constant(logits, indices) and not _is_constant(reference_logits, indices):
                defect = "every image gets the same logits"
            elif precision == "fp32":
                defect = f"fp32 logits differ by {max_error:.2%} of their range"
        comparisons[name] = LogitComparison(max_error=max_error, defect=defect)
    return comparisons


def _compute_relative_errors(reference_logits: FloatArray, logits: FloatArray) -> FloatArray:
    """Return each image's maximum absolute error, divided by the range of `reference_logits`."""
    errors = np.empty(len(logits), np.float32)
    for start in range(0, len(logits), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        errors[chunk] = np.abs(logits[chunk] - reference_logits[chunk]).max(axis=1)
    errors /= max(float(np.ptp(reference_logits)), _MIN_LOGIT_RANGE)
    return errors


def _is_constant(logits: FloatArray, indices: IndexArray) -> bool:
    first_logits = logits[indices[0]]
    return all(np.array_equal(logits[index], first_logits) for index in indices)
