"""The `bench` and `shrink` commands."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import (
    BackendName,
    CudaGraphs,
    Json,
    MovedData,
    RunDirectory,
    RunOutputDirectory,
    Threads,
    Tolerance,
)
from dgdeploy.cli.output import print_json, print_line, print_table
from dgdeploy.cli.result_tables import print_domain_table
from dgdeploy.cli.train import configure_training_process
from dgdeploy.errors import DgdeployError

if TYPE_CHECKING:
    from dgdeploy.evaluation.latency import Percentiles
    from dgdeploy.workflows._bench import BenchmarkResult
    from dgdeploy.workflows._shrink import ShrinkResult

logger = logging.getLogger(__name__)

app = Typer()


@app.command(rich_help_panel="Ship")
def bench(
    model: Annotated[
        Path | None,
        Argument(help="A model file, or a run to compare all its files. By default, the latest."),
    ] = None,
    engine: Annotated[Path | None, Option(help="A TensorRT engine, instead of MODEL.")] = None,
    backend: BackendName = None,
    threads: Threads = None,
    batch: Annotated[int, Option(help="The batch size of the model-only measurement.")] = 1,
    images: Annotated[
        list[Path] | None,
        Option(help="An image file or directory to classify. By default, a 1080p JPEG."),
    ] = None,
    seconds: Annotated[float, Option(help="The duration of each measurement.")] = 3,
    rate: Annotated[float | None, Option(help="Calls per second, to simulate a camera.")] = None,
    max_p99: Annotated[
        float | None,
        Option(min=0, help="Exit with 1 if the p99 image-to-label latency exceeds this, in ms."),
    ] = None,
    cuda_graphs: CudaGraphs = False,
    json: Json = False,
) -> None:
    """Measure latency, throughput and memory on this machine, and recommend a model file."""
    if model and engine:
        raise DgdeployError(f"Pass MODEL or --engine, not both: got {model} and {engine}.")
    result = workflows.bench(
        engine or model,
        backend=backend,
        threads=threads,
        batch=batch,
        images=images or (),
        seconds=seconds,
        rate=rate,
        cuda_graphs=cuda_graphs,
    )
    if json:
        print_json(result)
    else:
        _print_benchmark_result(result)
    p99 = result.image_to_label.p99
    is_within_limit = max_p99 is None or p99 <= max_p99
    if not is_within_limit:
        logger.error(
            f"For {result.model.name}, p99 is {p99:.2f} ms, above the limit of {max_p99:g} ms."
        )
        raise Exit(1)


def _print_benchmark_result(result: "BenchmarkResult") -> None:
    title = f"{result.model.name} on {result.backend} ({result.version}, {result.device})"
    if result.cuda_graphs:
        title += ", with CUDA graphs"
    print_line(title)

    rows = [
        _format_latency_row(
            f"Model alone, batch {result.batch}",
            result.model_alone,
            result.model_alone.images_per_second,
        )
    ]
    for stage, percentiles in result.stages.items():
        rows.append(_format_latency_row(f"  {stage.replace('_', '-')}", percentiles))
    rows.append(
        _format_latency_row(
            "Image to label", result.image_to_label, result.image_to_label.images_per_second
        )
    )
    print_table(("", ">p50 ms", ">p90 ms", ">p99 ms", ">Images/s"), rows)
    print_line(f"Image to label was measured on {result.images}.")

    if result.peak_memory:
        memory_line = f"Peak memory: {result.peak_memory / 2**20:.0f} MiB"
        if result.backend in ("cuda", "tensorrt"):
            memory_line += ", excluding GPU memory"
        print_line(memory_line)
    if result.compared:
        _print_file_comparison(result)


def _format_latency_row(
    title: str, percentiles: "Percentiles", images_per_second: float | None = None
) -> tuple[str, ...]:
    return (
        title,
        _format_milliseconds(percentiles.p50),
        _format_milliseconds(percentiles.p90),
        _format_milliseconds(percentiles.p99),
        f"{images_per_second:,.0f}" if images_per_second else "",
    )


def _print_file_comparison(result: "BenchmarkResult") -> None:
    rows = [
        (
            timing.model.name,
            timing.backend,
            _format_milliseconds(timing.model_alone.p50),
            _format_milliseconds(timing.image_to_label.p50),
            _format_milliseconds(timing.image_to_label.p99),
            f"{timing.verdict} ({timing.note})" if timing.note else timing.verdict,
        )
        for timing in result.compared
    ]
    print_line()
    print_table(("File", "Backend", ">Model ms", ">To label ms", ">p99 ms", "Verdict"), rows)
    if best := result.recommended:
        print_line(f"Recommended: {best.model.name} on {best.backend} (verdict: {best.verdict})")
    else:
        print_line("No file has been accepted on these backends. Run `dgdeploy verify` on one.")


def _format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:.3f}" if milliseconds < 1 else f"{milliseconds:.2f}"


@app.command(rich_help_panel="Ship")
def shrink(
    run: RunDirectory = None,
    minutes: Annotated[float, Option(help="The time budget of the search.")] = 20,
    tolerance: Tolerance = 1.0,
    out: RunOutputDirectory = None,
    data: MovedData = None,
    json: Json = False,
) -> None:
    """Find the fastest smaller model that keeps every source domain's accuracy."""
    configure_training_process()
    result = workflows.shrink(run, minutes=minutes, tolerance=tolerance / 100, out=out, data=data)
    if json:
        print_json(result)
    else:
        _print_shrink_result(result)
    raise Exit(0 if result.accepted else 1)


def _print_shrink_result(result: "ShrinkResult") -> None:
    print_line()
    _print_trial_table(result)
    print_line()
    if not result.run:
        print_line(
            "No smaller model kept its accuracy. Try more --minutes, or a higher --tolerance."
        )
        return
    print_domain_table(result.domains, result.held_out_regressions, "Parent", "Shrunk")
    print_line(
        f"\nThe model is {result.speed_up:.1f} times as fast as its parent, in fp32 on this CPU."
    )
    if result.held_out_regressions:
        print_line(f"The run is in {result.run}, and has not become the latest.")
    else:
        print_line(f"The run is in {result.run}. Next: dgdeploy export --int8")


def _print_trial_table(result: "ShrinkResult") -> None:
    from dgdeploy.data.corruptions import CORRUPTED_DOMAIN

    rows = []
    for trial in result.trials:
        height, width = trial.size
        domain = trial.find_worst_domain()
        status = "yes" if trial.keeps_accuracy else "no"
        if trial == result.chosen:
            status = "chosen"
        rows.append(
            (
                f"{height}x{width}",
                str(len(trial.widths)),
                f"{trial.flops_reduction:.1f}x",
                f"{100 * trial.accuracy_drops[domain]:.1f} in {domain}",
                f"{100 * trial.accuracy_drops[CORRUPTED_DOMAIN]:.1f}",
                status,
            )
        )
    headers = (
        "Size",
        ">Pruned\nblocks",
        ">FLOPs\nreduction",
        "Largest\naccuracy drop",
        ">On corrupted\ncopies",
        "Keeps\naccuracy",
    )
    print_table(headers, rows)
