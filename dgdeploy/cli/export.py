"""The `export` and `verify` commands."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import (
    BackendName,
    CudaGraphs,
    Json,
    Layout,
    MinRecall,
    ModelFile,
    MovedData,
    RunDirectory,
    StoreDirectory,
    Strict,
    Tolerance,
)
from dgdeploy.cli.output import print_json, print_line
from dgdeploy.cli.result_tables import (
    print_accuracy_hint,
    print_build_result,
    print_file_summary,
    print_parity_result,
    print_parity_results,
    print_site_result,
)
from dgdeploy.errors import DgdeployError

if TYPE_CHECKING:
    from dgdeploy.runtime.frame import FrameSize
    from dgdeploy.workflows._export import ExportedFile, ExportResult


app = Typer()

_MIN_SIGNIFICANT_SPEEDUP = 1.05  # a smaller speedup is within the noise of a short measurement


@app.command(rich_help_panel="Ship")
def export(
    run: RunDirectory = None,
    fp16: Annotated[bool, Option("--fp16", help="Also write model.fp16.onnx, for GPUs.")] = False,
    int8: Annotated[
        bool, Option("--int8", help="Also write model.int8.onnx and model.int8-trt.onnx.")
    ] = False,
    frame_size: Annotated[
        str | None,
        Option(
            metavar="WIDTHxHEIGHT|any",
            help="Also write model.frame.onnx, which takes a raw frame and resizes it itself.",
        ),
    ] = None,
    channels: Annotated[
        Literal["rgb", "bgr"], Option(help="The channel order of those frames.")
    ] = "rgb",
    no_plan: Annotated[
        bool, Option("--no-plan", help="Skip building the TensorRT engine, model.plan.")
    ] = False,
    tolerance: Tolerance = 1.0,
    strict: Strict = False,
    data: MovedData = None,
    json: Json = False,
) -> None:
    """Remove training-only modules, write ONNX files, and verify each one."""
    result = workflows.export(
        run,
        fp16=fp16,
        int8=int8,
        frame_size=_parse_frame_size(frame_size),
        channels=channels,
        plan=not no_plan,
        tolerance=tolerance / 100,
        strict=strict,
        data=data,
    )
    if json:
        print_json(result)
    else:
        _print_export_result(result)
    if result.plan_error:
        raise DgdeployError(
            f"The ONNX files are written, but no TensorRT engine was built. {result.plan_error}"
        )
    is_engine_accepted = result.plan is None or result.plan.accepted
    if not is_engine_accepted or not all(file.accepted for file in result.files):
        raise Exit(1)


def _parse_frame_size(text: str | None) -> "FrameSize | None":
    if text is None:
        return None
    if text == "any":
        return "any"
    match = re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text)
    if not match:
        raise DgdeployError(
            f"--frame-size must be WIDTHxHEIGHT, as in 1920x1080, or any, got {text!r}."
        )
    return int(match[1]), int(match[2])


def _print_export_result(result: "ExportResult") -> None:
    for description in result.stripped:
        print_line(f"Strip: {description}")
    if result.stripped or result.trained_parameters != result.shipped_parameters:
        print_line(
            f"{result.trained_parameters:,} parameters trained, "
            f"{result.shipped_parameters:,} exported"
        )
        print_line()
    print_parity_results([verdict for file in result.files for verdict in file.verdicts])
    for file in result.files:
        print_file_summary(file)
        _print_excluded_backends(file)
        _print_int8_summary(file)
    if result.frame and result.files[0].accepted:
        print_line(
            f"The frame files take {result.frame.describe_frames()}, and output probabilities."
        )
    for path in result.removed:
        print_line(f"Removed {path}: it had another frame size, channel order or calibration.")
    if calibration := result.calibration:
        print_line(
            f"Calibrated on {calibration.image_count:,} images of {calibration.site}, of which "
            f"{calibration.review_rate:.1%} go to review."
        )
    print_accuracy_hint(result.files[0].verdicts[0])
    if result.plan:
        print_line()
        print_build_result(result.plan)
    elif result.plan_skipped:
        print_line(f"No TensorRT engine was built. {result.plan_skipped}")
    elif result.plan_source and not result.plan_error:
        print_line("No TensorRT engine was built: `dgdeploy doctor` shows what is missing.")
        print_line(
            f"On the device, in a bundle from `dgdeploy pack`: dgdeploy build {result.plan_source}"
        )


def _print_excluded_backends(file: "ExportedFile") -> None:
    if file.accepted:
        for backend, reason in file.excluded_backends.items():
            print_line(f"  It ships for the other backends, but not for {backend}. {reason}")


def _print_int8_summary(file: "ExportedFile") -> None:
    report = file.quantization
    if report and report.float_layers:
        print_line(
            f"  {len(report.float_layers)} of {report.layer_count} layers stay in float, with "
            f"{report.float_mac_fraction:.0%} of FLOPs: in int8 they change too many predictions."
        )
    for backend, speedup in file.speed_ups.items():
        if speedup < _MIN_SIGNIFICANT_SPEEDUP:
            comparison = f"no faster than fp32 ({speedup:.1f}x), only smaller"
        else:
            comparison = f"{speedup:.1f} times as fast as fp32"
        print_line(f"  On {backend} here it is {comparison}.")


@app.command(rich_help_panel="Ship")
def verify(
    model: ModelFile = None,
    backend: BackendName = None,
    tolerance: Tolerance = 1.0,
    min_recall: MinRecall = 0,
    strict: Strict = False,
    run: StoreDirectory = None,
    data: Annotated[
        Path | None, Option(help="A new site's images, or the run's own if they have moved.")
    ] = None,
    layout: Layout = None,
    no_labels: Annotated[
        bool,
        Option("--no-labels", help="Ignore a new site's labels, and count changed predictions."),
    ] = False,
    cuda_graphs: CudaGraphs = False,
    json: Json = False,
) -> None:
    """Check, domain by domain, that a model file's predictions match its checkpoint's."""
    result = workflows.verify(
        model,
        backend=backend,
        tolerance=tolerance / 100,
        min_recall=min_recall / 100,
        run=run,
        data=data,
        layout=layout,
        labels=not no_labels,
        cuda_graphs=cuda_graphs,
    )
    # Imported here, so that --help does not load the evaluation package.
    from dgdeploy.evaluation.results import SiteResult

    if json:
        print_json(result)
    elif isinstance(result, SiteResult):
        print_site_result(result)
        print_accuracy_hint(result)
    else:
        print_parity_result(result)
        print_accuracy_hint(result)
    if not result.is_accepted(strict):
        raise Exit(1)
