"""The `demo`, `train`, `import`, `preview` and `sweep` commands."""

import os
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import Data, Json, Overrides, RecipeFile, RunOutputDirectory
from dgdeploy.cli.output import format_domain, format_verdict, print_json, print_line, print_table
from dgdeploy.errors import require_extra

if TYPE_CHECKING:
    from dgdeploy.artifacts.run import Run
    from dgdeploy.workflows._demo import DemoResult

app = Typer()


def configure_training_process() -> None:
    """Call `configure_process`, which is imported late because other commands need no torch.

    Raises:
        DgdeployError: The training dependencies are not installed.
    """
    with require_extra("train,cpu"):
        from dgdeploy.training.device import configure_process
    configure_process()


@app.command(rich_help_panel="Train")
def demo(
    out: Annotated[
        Path | None, Option(help="An empty output directory. Default: a new one under runs/.")
    ] = None,
    json: Json = False,
) -> None:
    """Train, export, verify and adapt on generated images, offline, in under two minutes."""
    configure_training_process()
    result = workflows.demo(out)
    if json:
        print_json(result)
    else:
        _print_demo(result)
    exports = [*result.exports.values(), result.adapted_export]
    files = [file for export in exports for file in export.files]
    raise Exit(0 if all(file.accepted for file in files) else 1)


def _print_demo(result: "DemoResult") -> None:
    rows = []
    for method, training_result in result.results.items():
        export = result.exports[method]
        fp32_file, int8_file, *_ = export.files
        scores = training_result.domains
        source_accuracy = mean(score.accuracy for score in scores.values() if not score.held_out)
        rows.append(
            (
                method,
                f"{source_accuracy:.1%}",
                f"{scores[result.held_out].accuracy:.1%}",
                f"{export.trained_parameters:,}",
                f"{export.shipped_parameters:,}",
                format_verdict(fp32_file.verdicts[0].verdict),
                format_verdict(int8_file.verdicts[0].verdict),
            )
        )
    header = (
        "Method",
        ">Source\ndomains",
        f">Held out\n{result.held_out}",
        ">Trained\nparams",
        ">Exported\nparams",
        "fp32",
        "int8",
    )
    print_line()
    print_table(header, rows)
    print_line("\nOne seed on synthetic images shows the workflow. It does not rank the methods.")
    print_line(
        "'unproven' means that no accuracy drop was detected, but there are too few images to "
        "rule out a drop of 1 point."
    )
    adaptation = result.adaptation
    site = adaptation.domains[result.held_out]
    print_line(
        f"\nAfter `select` and `adapt` on {adaptation.labelled_frames} labelled and "
        f"{adaptation.unlabelled_frames} unlabelled new {result.held_out} images, {method} goes "
        f"from {site.before:.1%} to {site.after:.1%} there."
    )
    example_file = result.adapted_export.files[0]
    print_line("\nEmbed the model:\n\n    from dgdeploy import Classifier\n")
    print_line(f"    with Classifier({str(example_file.path)!r}) as model:")
    print_line(f"        print(model.predict({str(result.image)!r}).label)")


@app.command(rich_help_panel="Train")
def train(
    recipe: RecipeFile,
    data: Data = None,
    out: RunOutputDirectory = None,
    overrides: Overrides = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume the run in --out, or the latest run.")
    ] = False,
    finish: Annotated[
        bool,
        Option("--finish", help="Finish that run from its best saved epoch, without training."),
    ] = False,
    json: Json = False,
) -> None:
    """Train one run from a recipe."""
    configure_training_process()
    run = workflows.train(
        recipe, data=data, out=out, overrides=overrides or (), resume=resume, finish=finish
    )
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only rank 0 prints the result
        _print_run(run, json)


@app.command("import", rich_help_panel="Train")
def import_model(
    file: Annotated[Path, Argument(help="An ONNX classifier, or a timm checkpoint.")],
    recipe: RecipeFile,
    classes: Annotated[
        list[str] | None,
        Option(help="The class name of each output, in order: comma-separated or repeated."),
    ] = None,
    channels: Annotated[
        Literal["rgb", "bgr"] | None,
        Option(help="The model's input channel order. Default: its metadata, else rgb."),
    ] = None,
    settings_check: Annotated[
        bool, Option(help="Fail if another class order or normalization is more accurate.")
    ] = True,
    data: Data = None,
    out: RunOutputDirectory = None,
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Create a run from a model that was trained elsewhere."""
    class_names = classes or []
    if len(class_names) == 1:
        class_names = class_names[0].split(",")
    run = workflows.import_model(
        file,
        recipe,
        classes=class_names,
        channels=channels,
        settings_check=settings_check,
        data=data,
        out=out,
        overrides=overrides or (),
    )
    _print_run(run, json)


def _print_run(run: "Run", json: bool) -> None:
    result = run.result
    if json:
        print_json({"run": run.directory, "result": result})
        return
    rows = [
        (
            format_domain(name, score.held_out),
            f"{score.images:,}",
            f"{score.accuracy:.1%}",
            f"{score.balanced_accuracy:.1%}",
            f"{score.worst_class} {score.worst_recall:.1%}",
        )
        for name, score in result.domains.items()
    ]
    print_line()
    print_table(("Domain", ">Images", ">Accuracy", ">Balanced", ">Worst class"), rows)
    if run.metadata.imported:
        print_line(
            "\nIf the model was trained on any of these images, these accuracies are inflated."
        )
    else:
        print_line(f"\nEpoch {result.selected_epoch} was selected on source validation.")
    if result.early_stop:
        print_line(result.early_stop.format_message())
    if result.oracle_accuracy is not None:
        print_line(
            "Oracle selection, which uses held-out labels, would score "
            f"{result.oracle_accuracy:.1%} on the held-out data. That model is not saved."
        )
    print_line(f"The run is in {run.directory}. Next: dgdeploy export --int8")


@app.command(rich_help_panel="Train")
def preview(
    recipe: RecipeFile,
    data: Data = None,
    out: Annotated[Path, Option(help="The PNG file to write.")] = Path("augment.png"),
    overrides: Overrides = None,
) -> None:
    """Write a grid of augmented images, to check that augmentation preserves their class."""
    path = workflows.preview(recipe, data=data, out=out, overrides=overrides or ())
    print_line(f"Wrote {path}. Each row is one image: the original, then augmented versions.")


@app.command(rich_help_panel="Train")
def sweep(
    recipe: RecipeFile,
    data: Data = None,
    out: Annotated[
        Path | None, Option(help="The sweep directory. Default: one under runs/.")
    ] = None,
    overrides: Overrides = None,
    methods: Annotated[
        str, Option(help="Comma-separated method names. Default: erm and the recipe's method.")
    ] = "",
    seeds: Annotated[int, Option(min=1, help="The number of seeds per method and fold.")] = 1,
    folds: Annotated[
        int,
        Option(min=2, help="The maximum number of folds. With more domains, a fold has several."),
    ] = 5,
    json: Json = False,
) -> None:
    """Run leave-one-domain-out training over methods and seeds. Repeat the command to resume."""
    configure_training_process()
    summary = workflows.sweep(
        recipe,
        data=data,
        out=out,
        overrides=overrides or (),
        methods=methods.replace(",", " ").split(),
        seeds=seeds,
        folds=folds,
    )
    if json:
        print_json(summary)
        return
    header, *rows = summary.format_cells()
    method_heading, *accuracy_headings = header
    print_line()
    print_table((method_heading, *(f">{heading}" for heading in accuracy_headings)), rows)
    print_line(f"\n{summary.format_caption()}\nThe table and its plot are in {summary.directory}.")
