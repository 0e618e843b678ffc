"""The accuracy of a run before and after adaptation, on images that neither model trained on."""

from typing import Literal

import msgspec
import numpy as np

from dgdeploy.array_types import IndexArray
from dgdeploy.artifacts.run import Run
from dgdeploy.data.index import (
    DatasetIndex,
    format_adapted_domain,
    group_indices_by,
    is_adapted_domain,
)
from dgdeploy.data.loader import EVAL_BATCH_SIZE, iter_image_batches
from dgdeploy.data.split import Split
from dgdeploy.evaluation.gate import compare_predictions
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.distillation.teacher import RunTeacher

DomainRole = Literal["source", "site", "held out"]


class DomainComparison(msgspec.Struct, frozen=True):
    """One domain's accuracy, from 0 to 1, before and after adaptation."""

    role: DomainRole
    """A "site" row has other images of a domain that the model adapted to."""
    images: int
    before: float
    after: float


def compare_runs(
    parent: RunTeacher, parent_split: Split, run: Run, split: Split, tolerance: float
) -> tuple[dict[str, DomainComparison], list[str]]:
    """Score `parent` and the adapted `run` on the evaluation images of `split`.

    Returns:
        Each domain's accuracies, and a message for each validation domain or class whose accuracy
        dropped significantly and by more than `tolerance`. Held-out images decide nothing.
    """
    parent_held_out = parent_split.held_out
    is_frame = np.isin(parent_held_out.file_hash, split.train.file_hash)
    site_domains = parent_held_out.select_images(is_frame).list_present_domains()
    domains = {}
    failures: list[str] = []
    for index, is_held_out in ((split.validation, False), (split.held_out, True)):
        if not len(index):
            continue
        before = _predict_with_parent(parent, parent_split, index)
        after = decide_classes(run.load_reference_logits(index.file_hash))
        if not is_held_out:
            failures = compare_predictions(index, before, after, tolerance=tolerance).failures
        for code, indices in group_indices_by(index.domain).items():
            name = index.domains[code]
            role: DomainRole = "held out" if is_held_out else "source"
            has_frames = name in site_domains or format_adapted_domain(name) in index.domains
            if has_frames or is_adapted_domain(name):
                role = "site"
            domains[name] = DomainComparison(
                role=role,
                images=len(indices),
                before=float((before[indices] == index.label[indices]).mean()),
                after=float((after[indices] == index.label[indices]).mean()),
            )
    return domains, failures


def _predict_with_parent(
    parent: RunTeacher, parent_split: Split, index: DatasetIndex
) -> IndexArray:
    """Return the parent's predictions as indices into `index.classes`, from storage if possible."""
    is_stored = np.isin(index.file_hash, parent_split.evaluation.file_hash)
    predictions = np.empty(len(index), np.int64)
    predictions[is_stored] = decide_classes(
        parent.run.load_reference_logits(index.file_hash[is_stored])
    )
    if not is_stored.all():
        pixels = parent.run.metadata.pixels
        batches = iter_image_batches(index.select_images(~is_stored), pixels, EVAL_BATCH_SIZE)
        logits = [parent.model.predict_logits(batch, parent.device_context) for batch in batches]
        predictions[~is_stored] = decide_classes(np.concatenate(logits))
    class_codes = np.array([index.classes.index(name) for name in parent_split.index.classes])
    return class_codes[predictions]
