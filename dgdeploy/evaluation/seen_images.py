"""Exclusion of the images that a model trained or adapted on from those that it is scored on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dgdeploy.artifacts.bundle import Bundle
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.seen_hashes import SeenHashes, match_hashes
from dgdeploy.data.grouping import cluster_near_duplicates
from dgdeploy.data.index import DatasetIndex
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import ModelCard


@dataclass(frozen=True, eq=False, kw_only=True)
class UnseenImages:
    """The images that no model trained or adapted on."""

    index: DatasetIndex
    is_validation: NDArray[np.bool_]
    """Whether each image of `index` is a source validation image, and therefore not unseen."""
    trained_count: int
    adapted_count: int
    notes: list[str]
    """What was excluded, and what could not be checked."""


def find_seen_hashes(
    model_path: Path, card: ModelCard, store: ModelStore | None = None
) -> SeenHashes:
    """Return the hashes of the images that a model has seen, from its bundle, run or card.

    Args:
        model_path: A model file.
        card: Its card.
        store: Its run or bundle. By default, the one that contains it or is under `runs/`.

    Raises:
        DgdeployError: If the run or bundle is damaged.
    """
    store = store or Bundle.find_for_model(model_path, card)
    if isinstance(store, Bundle) and (hashes := store.load_seen_hashes()):
        return hashes
    run = store if isinstance(store, Run) else Run.find_for_model(model_path, card)
    if run:
        return SeenHashes.from_split(run.load_split())
    return SeenHashes(adapted=card.provenance.adapted_hashes, is_complete=False)


def exclude_seen_images(index: DatasetIndex, models: Mapping[Path, SeenHashes]) -> UnseenImages:
    """Remove the images that any of the models trained or adapted on.

    Images are matched by content, never by name. A near-duplicate of a matched image in `index`
    is removed with it.

    Args:
        index: The images to score.
        models: The result of `find_seen_hashes` for each model file.

    Returns:
        The remaining images, with the counts of those that were removed.

    Raises:
        DgdeployError: If no image remains.
    """
    is_trained = match_hashes(index, b"".join(hashes.trained for hashes in models.values()))
    is_adapted = match_hashes(index, b"".join(hashes.adapted for hashes in models.values()))
    is_validation = match_hashes(index, b"".join(hashes.validation for hashes in models.values()))
    is_unmatched = ~(is_trained | is_adapted | is_validation)
    if is_unmatched.any() and not is_unmatched.all():
        clusters = cluster_near_duplicates(index)
        for mask in (is_trained, is_adapted, is_validation):
            mask |= is_unmatched & np.isin(clusters, clusters[mask])
    is_trained &= ~is_adapted
    is_scored = ~(is_trained | is_adapted)
    if not is_scored.any():
        model_names = " or ".join(str(model_path) for model_path in models)
        description = "images or adapted-on frames" if is_adapted.any() else "images"
        raise DgdeployError(
            f"All {len(index):,} images under {index.root} are training {description} of "
            f"{model_names}. Pass other images in --data."
        )

    notes = [
        f"The run of {model_path} was not found, so its training images are not excluded."
        for model_path, hashes in models.items()
        if not hashes.is_complete
    ]
    for mask, description in (
        (is_trained, "were trained on, and are not scored"),
        (is_adapted, "were adapted on, and are not scored"),
        (is_validation & is_scored, "are source validation images, so they are not unseen"),
    ):
        if mask.any():
            notes.append(f"{mask.sum():,} of {len(index):,} images {description}.")
    return UnseenImages(
        index=index.select_images(is_scored),
        is_validation=is_validation[is_scored],
        trained_count=int(is_trained.sum()),
        adapted_count=int(is_adapted.sum()),
        notes=notes,
    )
