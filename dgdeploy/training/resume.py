"""The checks that let a stored run continue with the recipe and split that it began with."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.artifacts.run import Run
from dgdeploy.config.loader import diff_recipes, override_recipe
from dgdeploy.config.migrations import FORMER_DEFAULTS, UNSTATED_LEARNING_RATE
from dgdeploy.config.schema import DataConfig, Recipe
from dgdeploy.data.builder import index_samples, list_samples
from dgdeploy.data.datasets.registry import DATASET_REGISTRY
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.split import PSEUDO_LABELLED, Split
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import format_truncated_list
from dgdeploy.training.defaults import get_peak_learning_rate

# These may differ between a run and its resumption, because the weights do not depend on them.
_IGNORED_KEYS = re.compile(r"data\.(roots\..+\.)?(root|images)|train\.(cache_gb|cuda_graphs)")


def read_unsplit_index(config: DataConfig) -> DatasetIndex:
    """Read the images and labels only. A stored split has its own domains and groups."""
    if not Path(config.root).is_dir() and config.root not in DATASET_REGISTRY:
        keys = ("domain_column", "context_column", "group_column")
        disabled_columns = {key: "" for key in keys if getattr(config, key) is None}
        config = msgspec.structs.replace(config, **disabled_columns)
    issues = IssueCollector()
    root, samples = list_samples(config, issues)
    index = index_samples(root, samples, config.region, issues)
    if issues.errors:
        issues.raise_if_errors()
    return index


def restore_split(run: Run, index: DatasetIndex, restart_hint: str) -> Split:
    """Return the split that `run` stored, on the files of `index`.

    A pseudo-labelled image keeps its stored label, whichever label it has in `index`.

    Args:
        run: A started run.
        index: The images as they are now.
        restart_hint: How to start a new run instead, for the error message.

    Raises:
        DgdeployError: An image was added, removed, renamed, modified or relabelled.
    """
    stored = run.load_split()
    pseudo_labelled_paths = set(stored.index.select_images(stored.role == PSEUDO_LABELLED).paths)
    stored_keys = _collect_sample_keys(stored.index, pseudo_labelled_paths)
    if changes := stored_keys ^ _collect_sample_keys(index, pseudo_labelled_paths):
        paths = sorted({path for path, _, _ in changes})
        raise DgdeployError(
            f"The data has changed since {run.directory} began: {format_truncated_list(paths)}. "
            f"Restore it, or {restart_hint}."
        )
    index_by_path = {path: position for position, path in enumerate(index.paths)}
    current = index.select_images(np.array([index_by_path[path] for path in stored.index.paths]))
    restored = replace(
        stored.index, root=index.root, image_stats=current.image_stats, subset=current.subset
    )
    return Split(restored, stored.role)


def _collect_sample_keys(
    index: DatasetIndex, pseudo_labelled_paths: set[str]
) -> set[tuple[str, int, str | None]]:
    """Return each image's path, file hash and label. A pseudo-label is replaced with None."""
    labels = (
        None if path in pseudo_labelled_paths else index.classes[label]
        for path, label in zip(index.paths, index.label, strict=True)
    )
    return set(zip(index.paths, index.file_hash.tolist(), labels, strict=True))


def restore_recipe(
    run: Run, recipe: Recipe, split: Split, default_keys: Collection[str], restart_hint: str
) -> Recipe:
    """Return `recipe` with the values that `run` began with.

    Args:
        run: A started run.
        recipe: The recipe that the command was given, after `resolve_defaults`.
        split: The result of `restore_split`.
        default_keys: Keys that the user left to their defaults. The run may have a former default.
        restart_hint: How to start a new run instead, for the error message.

    Raises:
        DgdeployError: `recipe` differs from the run's in a key that affects the weights.
    """
    stored = override_recipe(
        run.recipe,
        {"train.learning_rate": get_peak_learning_rate(run.recipe, UNSTATED_LEARNING_RATE)},
    )
    stored_values = diff_recipes(stored, recipe)
    restored_values = {
        key: value
        for key, value in stored_values.items()
        if key in default_keys and (key, value) in FORMER_DEFAULTS
    }
    if recipe.adapt:  # it never stops early, whichever value it stored
        restored_values["train.early_stopping"] = stored.train.early_stopping
    held_out = set(recipe.data.held_out)
    implied_domains = {
        *recipe.data.select_held_out(split.index.domains),
        *split.index.list_test_domains(),
    }
    if set(stored.data.held_out) in (held_out, held_out | implied_domains):
        restored_values["data.held_out"] = stored.data.held_out
    conflicts = [
        f"no {key}" if value is None else f"{key} = {msgspec.json.encode(value).decode()}"
        for key, value in stored_values.items()
        if not _IGNORED_KEYS.fullmatch(key) and key not in restored_values
    ]
    if conflicts:
        raise DgdeployError(
            f"The recipe differs from the one that {run.directory} began with, which had "
            f"{format_truncated_list(conflicts)}. Restore that, or {restart_hint}."
        )
    return override_recipe(recipe, restored_values)
