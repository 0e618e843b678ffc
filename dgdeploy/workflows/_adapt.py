"""The `adapt` command: continue a run on a new site's frames."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from dgdeploy.adaptation.comparison import DomainComparison, compare_runs
from dgdeploy.adaptation.site_split import SiteSplit, build_site_split
from dgdeploy.adaptation.student import build_recipe, build_student_trainer, check_training_size
from dgdeploy.adaptation.teaching import Targets, compute_targets
from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.resolve import find_run
from dgdeploy.artifacts.run import RUNS_DIRECTORY, Run, check_directory_unused
from dgdeploy.config.loader import override_recipe
from dgdeploy.config.schema import Recipe
from dgdeploy.data.bit_depth import check_frame_bit_depth
from dgdeploy.data.readers.frames import read_frame_labels, read_frames
from dgdeploy.data.split import PSEUDO_LABELLED, TRAIN
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP
from dgdeploy.evaluation.parity import check_tolerance
from dgdeploy.training.device import select_device
from dgdeploy.training.distillation.teacher import RunTeacher
from dgdeploy.training.finalize import copy_run
from dgdeploy.training.runner import train_split


class AdaptResult(msgspec.Struct, frozen=True, kw_only=True):
    """The adapted run, and how it compares with its parent. Accuracies run from 0 to 1."""

    run: Path
    parent: Path
    accepted: bool
    """Whether `failures` is empty, so that the run has become the latest."""
    teacher: str | None
    """A timm model's name, or "parent". None if nothing could teach, so the weights are equal."""
    objection: str | None
    """Why the foundation model is not the teacher."""
    unlabelled_frames: int
    labelled_frames: int
    """Those that were trained on. Any that were reserved for scoring are in `domains`."""
    new_classes: list[str]
    parent_label_accuracy: float | None
    """The parent's accuracy on the labelled frames."""
    teacher_label_accuracy: float | None
    """The teacher's cross-validated accuracy on them."""
    domains: dict[str, DomainComparison]
    """The site's accuracy is unknown unless one of these has the role "site"."""
    failures: list[str]


def adapt(
    run: Run | PathLike | None = None,
    *,
    data: PathLike,
    labels: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Iterable[str] = (),
    resume: bool = False,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    source_data: PathLike | None = None,
) -> AdaptResult:
    """Make a new run that continues from `run` on its source images plus a site's frames.

    A frozen teacher labels the frames. The new run becomes the latest unless it harms a source
    domain.

    Args:
        run: The parent, or its directory. By default, the latest run.
        data: The site's frames: a directory, a manifest or a video. Only `labels` labels them.
        labels: A CSV file with the columns `path` and `label`, as `select` writes it.
        out: The new run's directory. By default, a new one under `runs/`.
        overrides: Changes to the `adapt`, `teacher`, `train` and `augment` tables, each
            `table.key=value`.
        resume: Continue the run in `out`, or the newest unfinished adaptation of `run`.
        tolerance: The accuracy, from 0 to 1, that any source domain may lose.
        source_data: The parent's images, if they have moved.

    Returns:
        The new run's directory, and each domain's accuracy before and after.

    Raises:
        DgdeployError: If the parent is unfinished or only an ONNX graph, the frames or labels are
            invalid, the teacher cannot be loaded, or `out` is in use.
    """
    check_tolerance(tolerance)
    parent_run = find_run(run)
    output_directory = Path(out) if out else None
    if resume and output_directory is None:
        output_directory = _find_unfinished_adaptation(parent_run)
    if output_directory and not (resume and Run(output_directory).is_started):
        check_directory_unused(output_directory)
    recipe = build_recipe(parent_run, overrides)
    assert recipe.adapt
    if recipe.adapt.teacher == "parent" and labels is None:
        raise DgdeployError("adapt.teacher = 'parent' learns only from labels. Pass --labels.")

    device_context = select_device(recipe.train)
    with device_context.apply_settings():
        parent = RunTeacher(parent_run, device_context)
        parent_split = parent_run.load_split(source_data)
        parent_classes = parent_split.index.classes
        frames = read_frames(Path(data), recipe.data.region)
        check_frame_bit_depth(frames, parent_run.metadata.pixels)
        frame_labels = read_frame_labels(Path(labels), frames, parent_classes) if labels else {}
        site = build_site_split(parent_split, frames, frame_labels, recipe.adapt.max_frames)
        check_training_size(site)
        targets = compute_targets(site, parent, recipe)
        site = site.with_pseudo_labels(targets.pseudo_labels)

        labelled_count = len(site.list_indices(TRAIN, is_site=True))
        teacher = _get_teacher_name(recipe, targets, labelled_count)
        if teacher:
            adapted_run = _train_student(recipe, site, parent, targets, output_directory, resume)
            split = site.split
        else:
            adapted_run = copy_run(parent_run, parent_split, output_directory)
            split = parent_split
        domains, failures = compare_runs(parent, parent_split, adapted_run, split, tolerance)

    if not failures:
        adapted_run.make_latest()
    return AdaptResult(
        run=adapted_run.directory,
        parent=parent_run.directory,
        accepted=not failures,
        teacher=teacher,
        objection=targets.objection,
        unlabelled_frames=len(site.list_indices(PSEUDO_LABELLED, is_site=True)),
        labelled_frames=labelled_count,
        new_classes=[name for name in split.index.classes if name not in parent_classes],
        parent_label_accuracy=targets.parent_label_accuracy,
        teacher_label_accuracy=targets.teacher_label_accuracy,
        domains=domains,
        failures=failures,
    )


def _find_unfinished_adaptation(parent: Run) -> Path:
    """Return the newest directory under `runs/` with an unfinished adaptation of `parent`."""
    for directory in sorted(RUNS_DIRECTORY.glob("*"), reverse=True):
        with suppress(DgdeployError):  # not a run, or a damaged one
            run = Run.open_directory(directory)
            config = run.recipe.adapt
            if (
                config
                and not run.metadata.result
                and Path(config.run) == parent.directory.resolve()
            ):
                return directory
    raise DgdeployError(
        f"{RUNS_DIRECTORY} has no unfinished adaptation of {parent.directory}. Name its directory "
        "with --out, or leave out --resume."
    )


def _get_teacher_name(recipe: Recipe, targets: Targets, labelled_count: int) -> str | None:
    """Without labels the parent has nothing to teach itself, so there is no teacher."""
    if recipe.teacher and targets.embeddings is not None:
        return recipe.teacher.backbone
    return "parent" if labelled_count else None


def _train_student(
    recipe: Recipe,
    site: SiteSplit,
    parent: RunTeacher,
    targets: Targets,
    output_directory: Path | None,
    resume: bool,
) -> Run:
    if targets.embeddings is None:
        recipe = recipe.without_teacher()
    # A held-out domain whose images are all frames is no longer scored.
    held_out = site.split.list_held_out_domains()
    return train_split(
        override_recipe(recipe, {"data.held_out": list(held_out)}),
        site.split,
        output_directory,
        resume=resume,
        latest=False,
        trainer_factory=partial(
            build_student_trainer, site=site, parent_model=parent.model, targets=targets
        ),
        preprocess_config=parent.run.metadata.pixels,
    )
