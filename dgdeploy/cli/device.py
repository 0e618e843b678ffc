"""The `build`, `pack` and `doctor` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import (
    Json,
    ModelFile,
    MovedData,
    RunDirectory,
    StoreDirectory,
    Strict,
    Tolerance,
)
from dgdeploy.cli.output import print_json, print_line
from dgdeploy.cli.result_tables import print_build_result
from dgdeploy.formatting import quote_argument

if TYPE_CHECKING:
    from dgdeploy.workflows._pack import PackResult

app = Typer()

# By default, one model that does not load stops Triton, or keeps it from reporting ready.
_TRITON_COMMAND = "tritonserver --exit-on-error=false --strict-readiness=false --model-repository"


@app.command(rich_help_panel="Device")
def build(
    model: ModelFile = None,
    rtx: Annotated[
        bool, Option("--rtx", help="Use TensorRT-RTX, which builds without a GPU.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="The engine file. By default, model.plan or model.frame.plan.")
    ] = None,
    max_batch: Annotated[
        int | None,
        Option(help="The engine's largest batch size. By default 8, or 1 for a frame file."),
    ] = None,
    workspace: Annotated[int, Option(help="Temporary memory per layer, in MiB.")] = 1024,
    tolerance: Tolerance = 1.0,
    strict: Strict = False,
    force: Annotated[
        bool,
        Option("--force", help="Replace a verified engine with an unverified or different one."),
    ] = False,
    run: StoreDirectory = None,
    data: MovedData = None,
    json: Json = False,
) -> None:
    """Build a TensorRT engine from an ONNX file, and verify it."""
    result = workflows.build(
        model,
        rtx=rtx,
        out=out,
        max_batch=max_batch,
        workspace=workspace,
        tolerance=tolerance / 100,
        strict=strict,
        force=force,
        run=run,
        data=data,
    )
    if json:
        print_json(result)
    else:
        print_build_result(result)
    if not result.accepted:
        raise Exit(1)


@app.command(rich_help_panel="Device")
def pack(
    run: RunDirectory = None,
    out: Annotated[
        Path | None, Option(help="A new directory. By default, RUN/bundle or RUN/triton.")
    ] = None,
    no_images: Annotated[bool, Option("--no-images", help="Omit the evaluation images.")] = False,
    triton: Annotated[
        bool, Option("--triton", help="Write a Triton model repository instead.")
    ] = False,
    data: MovedData = None,
    json: Json = False,
) -> None:
    """Bundle a run's model files with the data that verifies them on a device."""
    result = workflows.pack(run, out=out, images=not no_images, triton=triton, data=data)
    if json:
        print_json(result)
        return
    print_line(f"Wrote {result.directory} ({result.size / 1e6:.1f} MB): {', '.join(result.models)}")
    _print_file_statuses(result)
    if triton:
        print_line(f"Serve it with: {_TRITON_COMMAND} {quote_argument(result.directory)}")
    else:
        _print_bundle_instructions(result)


def _print_file_statuses(result: "PackResult") -> None:
    for name, status in result.statuses.items():
        line = f"  {name}: {status}"
        if name in result.failed_backends:
            line += f", but it failed on {', '.join(result.failed_backends[name])}"
        print_line(line)
    for name, reason in result.excluded.items():
        print_line(Text(f"Excluded {name}.", "yellow"), f" {reason}")


def _print_bundle_instructions(result: "PackResult") -> None:
    model_argument = Path(result.directory.name)
    if "model.onnx" not in result.models:
        model_argument /= result.models[0]
    command = f"dgdeploy verify {quote_argument(model_argument)}"
    if result.images:
        print_line("It contains your evaluation images. --no-images omits them.")
    else:
        command += " --data IMAGES"
    print_line(f"Copy the directory to the device, and run there: {command}")


@app.command(rich_help_panel="Device")
def doctor(json: Json = False) -> None:
    """Show what this machine can run, and how to install what is missing."""
    result = workflows.doctor()
    if json:
        print_json(result)
        return
    packages = ", ".join(f"{name} {version}" for name, version in result.packages.items())
    print_line(f"dgdeploy {result.dgdeploy} on Python {result.python}, {result.system}")
    print_line(f"CPU: {result.cpu}")
    print_line(f"GPU: {result.gpu or 'none found'}")
    print_line(f"Packages: {packages or 'no extras'}")
    print_line()
    # Scripts read the keys of `missing` from --json, so they keep the spelling "back end".
    unavailable_reasons = {
        feature.replace("back end", "backend"): reason for feature, reason in result.missing.items()
    }
    column_width = max(len(feature) for feature in unavailable_reasons)
    for feature, reason in unavailable_reasons.items():
        label = f"{feature:<{column_width}}  "
        if reason:
            print_line(label, Text("no ", "yellow"), f"  {reason}")
        else:
            print_line(label, Text("yes", "green"))
    for warning in result.warnings:
        print_line(f"Warning: {warning}")
