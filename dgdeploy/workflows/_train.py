"""The `train` command: from a recipe to a finished run."""

from collections.abc import Iterable
from pathlib import Path

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.run import Run
from dgdeploy.compression.student import build_trainer_with_parent
from dgdeploy.config.loader import list_default_keys
from dgdeploy.config.schema import Recipe
from dgdeploy.data.builder import load_recipe_with_data
from dgdeploy.errors import DgdeployError
from dgdeploy.training.loop import EpochCallback
from dgdeploy.training.runner import CommandHints, train_split

_TRAIN_HINTS = CommandHints(finish="with --finish to keep its best epoch so far")


def train(
    recipe: PathLike | Recipe,
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Iterable[str] = (),
    resume: bool = False,
    finish: bool = False,
    callback: EpochCallback | None = None,
) -> Run:
    """Train one run, and make it the latest.

    Args:
        recipe: A TOML file, or a `Recipe`.
        data: A copy of the recipe's data, which overrides `data.root`.
        out: The run's directory. By default, a new one under `runs/`.
        overrides: Changes to the recipe, each `table.key=value`.
        resume: Continue the run in `out`, or the latest run.
        finish: Finish that run from its best saved epoch, and train no further. It implies
            `resume`.
        callback: Called with the `EpochMetrics` of each validated epoch. If it returns True,
            training stops, and the run is finished from its best epoch. Under `torchrun`, only
            rank 0 calls it.

    Returns:
        The finished run.

    Raises:
        DgdeployError: If the recipe or data is invalid or differs from the resumed run's, `out`
            is in use, `finish` finds no saved epoch, `callback` is not callable, or training fails.
    """
    if callback is not None and not callable(callback):
        raise DgdeployError(f"callback must be callable, got {callback!r}.")
    overrides = list(overrides)
    loaded_recipe = load_recipe_with_data(recipe, overrides, data)
    if loaded_recipe.adapt:
        raise DgdeployError(
            "The recipe has an [adapt] table, which only `dgdeploy adapt` uses. Remove the table, "
            "or run that command."
        )
    return train_split(
        loaded_recipe,
        split=None,
        output_directory=Path(out) if out else None,
        resume=resume,
        latest=True,
        default_keys=list_default_keys(recipe, overrides),
        trainer_factory=build_trainer_with_parent,
        hints=_TRAIN_HINTS,
        finish=finish,
        callback=callback,
    )
