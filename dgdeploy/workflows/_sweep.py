"""The `sweep` command: leave-one-domain-out training over methods and seeds."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.run import RUNS_DIRECTORY, Run
from dgdeploy.compression.student import build_trainer_with_parent
from dgdeploy.config.loader import list_default_keys, override_recipe, to_toml
from dgdeploy.config.schema import Recipe
from dgdeploy.data.builder import (
    build_preprocess_config,
    load_recipe_with_data,
    read_index,
    split_and_check,
)
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.split import Split
from dgdeploy.data.subsets import parse_subset
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.reports.sweep import SweepResult, SweepRow, write_summary
from dgdeploy.training.builder import TrainingSetup
from dgdeploy.training.device import select_device
from dgdeploy.training.resume import restore_split
from dgdeploy.training.runner import CommandHints, train_split
from dgdeploy.training.schedule import Schedule
from dgdeploy.training.time_estimate import (
    Timings,
    estimate_run_seconds,
    format_duration,
    measure_step_time,
    measure_timings,
)

logger = logging.getLogger(__name__)

_SWEEP_HINTS = CommandHints("repeat the same command", "choose another --out to start a new sweep")


@dataclass(frozen=True)
class _Job:
    recipe: Recipe
    fold: str
    directory: Path

    @property
    def is_finished(self) -> bool:
        run = Run(self.directory)
        return run.is_started and run.metadata.result is not None


def sweep(
    recipe: PathLike | Recipe,
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Iterable[str] = (),
    methods: Sequence[str] = (),
    seeds: int = 1,
    folds: int = 5,
) -> SweepResult:
    """Train with each domain held out in turn, and tabulate the accuracy there.

    The same call resumes: finished runs are kept, and an interrupted one continues.

    Args:
        recipe: A TOML file, or a `Recipe`. Its `data.held_out` is ignored.
        data: A copy of the recipe's data, which overrides `data.root`.
        out: The sweep's directory. By default, one under `runs/`, named by the recipe's hash.
        overrides: Changes to the recipe, each `table.key=value`.
        methods: By default, ERM and the recipe's. If the recipe has a teacher, each method gets a
            row with it and a row without.
        seeds: How many seeds to run, counting up from `train.seed`.
        folds: With more domains than this, they are held out in this many groups.

    Returns:
        The sweep's directory, its folds, and one row per run.

    Raises:
        DgdeployError: If an argument, the recipe or the data is invalid, the data has fewer than
            two domains, or training fails.
    """
    if seeds < 1:
        raise DgdeployError(f"seeds must be at least 1, got {seeds}.")
    if folds < 2:
        raise DgdeployError(f"folds must be at least 2, got {folds}.")
    overrides = list(overrides)
    base_recipe = override_recipe(
        load_recipe_with_data(recipe, overrides, data), {"data.held_out": []}
    )
    default_keys = list_default_keys(recipe, overrides)
    variants = _list_variants(base_recipe, methods or ("erm", base_recipe.method.name))
    index = read_index(base_recipe.data)
    directory = Path(out) if out else RUNS_DIRECTORY / f"sweep-{_compute_recipe_hash(base_recipe)}"
    domains_by_fold = fold_domains(index, folds)
    jobs = [
        _Job(
            override_recipe(variant, {"data.held_out": held_out, "train.seed": seed}),
            fold,
            directory / f"{variant.display_name}-fold{number}-seed{seed}",
        )
        for seed in range(base_recipe.train.seed, base_recipe.train.seed + seeds)
        for variant in variants
        for number, (fold, held_out) in enumerate(domains_by_fold.items(), 1)
    ]
    splits = {
        fold: _load_split(index, [job for job in jobs if job.fold == fold])
        for fold in domains_by_fold
    }
    _log_time_estimate([job for job in jobs if not job.is_finished], len(jobs), splits, directory)

    summary = SweepResult(directory, list(domains_by_fold), [])
    for number, job in enumerate(jobs, 1):
        logger.info(
            f"\nRun {number} of {len(jobs)}: {job.recipe.display_name}, {job.fold} held out"
        )
        run = train_split(
            job.recipe,
            splits[job.fold],
            job.directory,
            resume=True,
            latest=False,
            default_keys=default_keys,
            hints=_SWEEP_HINTS,
            trainer_factory=build_trainer_with_parent,
        )
        # A run also holds out test images, which are not part of its fold.
        scores = {
            name: score
            for name, score in run.result.domains.items()
            if name in domains_by_fold[job.fold]
        }
        result = msgspec.structs.replace(run.result, domains=scores)
        summary.rows.append(SweepRow.from_result(job.recipe, job.fold, result))
        write_summary(summary)
    return summary


def _load_split(index: DatasetIndex, jobs: list[_Job]) -> Split:
    """Return the split of a fold's `jobs`: that of a started run, so that all share one split."""
    data_config = jobs[0].recipe.data
    expected_domains = {*data_config.held_out, *index.list_test_domains()}
    for job in jobs:
        run = Run(job.directory)
        if run.is_started and set(run.recipe.data.held_out) == expected_domains:
            return restore_split(run, index, _SWEEP_HINTS.restart)
    return split_and_check(index, data_config)


def fold_domains(index: DatasetIndex, folds: int) -> dict[str, list[str]]:
    """Group the domains into at most `folds` folds of similar size, by fold name."""
    test_domains = index.list_test_domains()
    names = [name for name in index.domains if name not in test_domains]
    is_predefined_split = index.subset is not None and index.subset.any()
    if len(names) < 2 or (is_predefined_split and all(map(parse_subset, names))):
        raise DgdeployError("A sweep holds domains out, and this data has one. Use `train`.")
    if len(names) <= folds:
        return {name: [name] for name in names}
    sizes = np.bincount(index.domain)
    members: list[list[int]] = [[] for _ in range(folds)]
    for code in np.argsort(-sizes, kind="stable"):  # largest first, each to the smallest fold
        if index.domains[code] not in test_domains:
            min(members, key=lambda fold: int(sizes[fold].sum())).append(int(code))
    return {
        f"fold {number}": [index.domains[code] for code in sorted(fold)]
        for number, fold in enumerate(members, 1)
    }


def _list_variants(base_recipe: Recipe, methods: Iterable[str]) -> list[Recipe]:
    recipes = [
        override_recipe(base_recipe, {"method.name": name}) for name in dict.fromkeys(methods)
    ]
    recipes_without_teacher = [recipe.without_teacher() for recipe in recipes if recipe.teacher]
    return recipes_without_teacher + recipes


def _compute_recipe_hash(recipe: Recipe) -> str:
    """Hash `recipe` without its method and seed, so that a later sweep can add others."""
    neutral = override_recipe(recipe.without_teacher(), {"method.name": "erm", "train.seed": 0})
    return hashlib.sha256(to_toml(neutral)).hexdigest()[:8]


def _log_time_estimate(
    jobs: list[_Job], total_count: int, splits: dict[str, Split], directory: Path
) -> None:
    """Log the expected duration. Timing each method also detects one that cannot run."""
    timings_by_method: dict[str, Timings] = {}
    seconds = 0.0
    for job in jobs:
        recipe, split = job.recipe.without_teacher(), splits[job.fold]
        if recipe.display_name not in timings_by_method:
            timings_by_method[recipe.display_name] = _measure_method(recipe, split)
        seconds += estimate_run_seconds(
            timings_by_method[recipe.display_name],
            Schedule(recipe, len(split.train)),
            len(split.validation),
            len(split.held_out),
        )
    estimate = f", about {format_duration(seconds)}" if jobs else ""
    if any(job.recipe.teacher for job in jobs):
        estimate += ", not counting the teacher"
    logger.info(f"Sweep in {directory}: {len(jobs)} of {total_count} runs to go{estimate}.")


def _measure_method(recipe: Recipe, split: Split) -> Timings:
    preprocess_config = build_preprocess_config(recipe, split)
    setup = TrainingSetup(recipe, split, preprocess_config, select_device(recipe.train))
    trainer = build_trainer_with_parent(setup)
    return measure_timings(trainer, measure_step_time(trainer))
