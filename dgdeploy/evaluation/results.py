"""Result structs of the parity check. Accuracies, rates and drops are fractions in [0, 1].

The encoded field names are the keys of `verify --json` and `verdicts.jsonl`, and must not change.
"""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from dgdeploy.runtime.card import Precision

GateStatus = Literal["pass", "unproven", "fail"]
AccuracyStatus = Literal["above_chance", "inconclusive", "chance"]

_STATUS_SEVERITY_ORDER = ("pass", "unproven", "fail")


def get_worst_status(statuses: Iterable[GateStatus]) -> GateStatus:
    """Return the most severe of `statuses`: "fail", then "unproven", then "pass"."""
    return max(statuses, key=_STATUS_SEVERITY_ORDER.index)


def is_accepted(status: GateStatus, strict: bool) -> bool:
    """Return whether `status` allows deployment. "unproven" does, unless `strict` is set."""
    return status == "pass" or (status == "unproven" and not strict)


class AccuracyFinding(msgspec.Struct, frozen=True, kw_only=True):
    """A model's accuracy in one domain, tested against chance."""

    status: AccuracyStatus
    domain: str
    accuracy: float
    chance_accuracy: float
    """The expected accuracy of the same predictions if they were independent of the labels."""

    def format_message(self) -> str:
        """Return a phrase such as "26.0% in night, not shown to be above chance (25.0%)"."""
        message = f"{self.accuracy:.1%} in {self.domain}"
        chance = f"chance ({self.chance_accuracy:.1%})"
        if self.status == "chance":
            return f"{message}, not shown to be above {chance}"
        if self.status == "inconclusive":
            return f"{message}, on too few independent images to rule out {chance}"
        return message


class DomainResult(msgspec.Struct, frozen=True, kw_only=True):
    """The comparison of a model with its reference in one domain."""

    held_out: bool
    images: int
    reference_accuracy: float
    accuracy: float
    flip_rate: float
    """The fraction of predictions that differ from the reference's."""
    lost: int
    """The number of images that only the reference classifies correctly."""
    gained: int
    """The number of images that only the model classifies correctly."""
    accuracy_drop: float = msgspec.field(name="fall")
    accuracy_drop_bound: float = msgspec.field(name="fall_bound")
    """The one-sided 95% upper confidence bound on `accuracy_drop`."""
    logit_error: float | None
    """The maximum absolute logit error, divided by the range of the reference logits.

    None if logits were not compared or are not finite.
    """
    verdict: GateStatus
    required_image_count: int | None = msgspec.field(name="images_to_settle")
    """For "unproven", the estimated sample size for a pass or a fail. None if over a million."""
    pooled: bool = False
    """Whether this source domain passed on the bound over all domains instead of its own."""
    sampled_images: int | None = None
    """How many of `images` the file ran on, if not all. `accuracy` is then the reference's."""


class TrainingEvidence(msgspec.Struct, frozen=True, kw_only=True):
    """The comparison on a sample of one source domain's training images."""

    images: int
    accuracy_drop: float = msgspec.field(name="fall")


class PredictionFlip(msgspec.Struct, frozen=True, kw_only=True):
    """An image whose predicted class differs from the reference's."""

    image: str
    label: str
    reference: str
    prediction: str = msgspec.field(name="answer")


class GateResult(msgspec.Struct, frozen=True, kw_only=True):
    """The comparison of a model's predictions with the reference's on labelled images."""

    verdict: GateStatus
    domains: dict[str, DomainResult]
    failures: list[str]
    """One message for each failed test."""
    parity: GateStatus
    """`verdict` without the `min_recall` test."""
    accuracy: AccuracyFinding
    pooled_accuracy_drop_bound: float = msgspec.field(name="pooled_fall_bound")
    """The 95% upper bound on the accuracy drop over all images together."""
    changes: list[PredictionFlip] = []
    """A sample of the changed predictions."""
    training_evidence: dict[str, TrainingEvidence] = {}


class VerificationResult(msgspec.Struct, frozen=True, kw_only=True):
    """The verdict for one model file, on one backend and device."""

    verdict: GateStatus
    model: str
    sha256: str
    precision: Precision
    backend: str
    version: str
    """The version of the backend's library."""
    device: str
    tolerance: float
    failures: list[str]
    """One message for each failed test."""
    notes: list[str]
    """What the check did not cover."""

    def is_accepted(self, strict: bool = False) -> bool:
        """Return whether the file may be deployed. `strict` also rejects "unproven"."""
        return is_accepted(self.verdict, strict)


class ParityResult(VerificationResult, frozen=True, kw_only=True):
    """The result of the parity check on a run's evaluation images."""

    domains: dict[str, DomainResult]
    time: datetime
    changes: list[PredictionFlip] = []
    parity: GateStatus | None = None
    """`verdict` without the `min_recall` test. Older logs lack this and the following fields."""
    accuracy: AccuracyFinding | None = None
    pooled_accuracy_drop_bound: float | None = msgspec.field(name="pooled_fall_bound", default=None)
    training_evidence: dict[str, TrainingEvidence] = {}
    adapted: bool = False
    """Whether the model adapted to a site. Its held-out rows then test no unseen domain."""


class SiteDomainResult(msgspec.Struct, frozen=True, kw_only=True):
    """The comparison of a model with its reference in one domain of a new site."""

    images: int
    reference_accuracy: float | None = None
    """None without labels, as are `accuracy` and `accuracy_drop`."""
    accuracy: float | None = None
    flip_rate: float | None
    """None where parity does not apply, as are `accuracy_drop` and `accuracy_drop_bound`."""
    accuracy_drop: float | None = msgspec.field(name="fall", default=None)
    accuracy_drop_bound: float | None = msgspec.field(name="fall_bound")
    """Without labels, the bound on `flip_rate`, which no accuracy drop can exceed."""
    verdict: GateStatus
    distance: float | None = None
    """The median distance from the training data, divided by the median in source validation."""
    unfamiliar: float | None = None
    """The fraction of out-of-distribution images. Both are None without an OOD detector."""


class SiteResult(VerificationResult, frozen=True, kw_only=True):
    """The result of the parity check on a new site's images."""

    site: Path
    labelled: bool
    domains: dict[str, SiteDomainResult]
    parity: GateStatus | None
    """None if the file is the reference itself, on the reference's backend."""
    accuracy: AccuracyFinding | None
    """None without labels."""
    excluded_images: int
    """The number of the site's images that the model trained on. They are not scored."""
