"""The `demo` command: train, export, verify and adapt on generated images, offline."""

import logging
import shutil
from pathlib import Path

import msgspec

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.run import Run, check_directory_unused, create_run_directory
from dgdeploy.artifacts.run_metadata import TrainingResult
from dgdeploy.config.loader import override_recipe
from dgdeploy.config.schema import DataConfig, ModelConfig, Recipe, TrainConfig
from dgdeploy.data.builder import read_split
from dgdeploy.data.datasets.synthetic import SIZE, write_shapes
from dgdeploy.training.runner import train_split
from dgdeploy.workflows._adapt import AdaptResult, adapt
from dgdeploy.workflows._export import ExportResult, export
from dgdeploy.workflows._select import select

logger = logging.getLogger(__name__)

HELD_OUT_DOMAIN = "chalk"
_METHODS = ("erm", "decaug", "stylize")  # the last is adapted
_FRAMES_PER_CLASS = 50
_LABEL_COUNT = 24


class DemoResult(msgspec.Struct, frozen=True):
    """Each method's accuracy and files, and an image to try them on."""

    held_out: str
    results: dict[str, TrainingResult]
    exports: dict[str, ExportResult]
    image: Path
    adaptation: AdaptResult
    """The last method's run, adapted on other images of the held-out style. It is the latest."""
    adapted_export: ExportResult


def demo(out: PathLike | None = None) -> DemoResult:
    """Draw shapes in four styles, hold one style out, and train, export and verify each method.

    The last run is then adapted to the held-out style, from new images and a few of their labels.

    Args:
        out: An empty directory for the images and runs. By default, a new one under `runs/`.

    Returns:
        The results of training, export and adaptation, and the path of a held-out image.

    Raises:
        DgdeployError: If `out` is not empty.
    """
    output_directory = Path(out) if out else create_run_directory("demo")
    check_directory_unused(output_directory)
    image_directory = output_directory / "images"
    logger.info(f"Drawing shapes in four styles into {image_directory}")
    write_shapes(image_directory, images_per_class=125)
    base_recipe = Recipe(
        DataConfig(str(image_directory.resolve()), held_out=(HELD_OUT_DOMAIN,)),
        ModelConfig("test_resnet", SIZE, pretrained=False),
        train=TrainConfig(epochs=10, batch_size=48, learning_rate=0.008),
    )
    split = read_split(base_recipe.data)
    results = {}
    exports = {}
    for method in _METHODS:
        logger.info("")
        recipe = override_recipe(base_recipe, {"method.name": method})
        run = train_split(recipe, split, output_directory / method, resume=False, latest=True)
        results[method] = run.result
        exports[method] = export(run, int8=True, plan=False)
    logger.info("")
    adaptation = _adapt_to_held_out_style(run, output_directory)
    return DemoResult(
        held_out=HELD_OUT_DOMAIN,
        results=results,
        exports=exports,
        image=image_directory / HELD_OUT_DOMAIN / "star" / "0.png",
        adaptation=adaptation,
        adapted_export=export(adaptation.run, plan=False),
    )


def _adapt_to_held_out_style(run: Run, output_directory: Path) -> AdaptResult:
    """Adapt with the run's own features as the teacher, which needs no download."""
    site_directory = output_directory / "site"
    write_shapes(site_directory, _FRAMES_PER_CLASS, seed=1)
    frame_directory = site_directory / HELD_OUT_DOMAIN
    for style_directory in set(site_directory.iterdir()) - {frame_directory}:
        shutil.rmtree(style_directory)
    selection = select(
        run,
        data=frame_directory,
        count=_LABEL_COUNT,
        out=output_directory / "selection.csv",
        teacher="parent",
    )
    # The generator's directory names stand in for the person who fills in the labels.
    rows = [f"{path},{Path(path).parent.name}\n" for path in selection.images]
    label_path = output_directory / "labels.csv"
    label_path.write_text("".join(["path,label\n", *rows]), encoding="utf-8")
    return adapt(
        run,
        data=frame_directory,
        labels=label_path,
        out=output_directory / "adapted",
        overrides=["adapt.teacher=parent", "adapt.steps=160"],
    )
