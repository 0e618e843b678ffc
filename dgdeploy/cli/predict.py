"""The `predict` command."""

import logging
import sys
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from dgdeploy import workflows
from dgdeploy.cli.options import BackendName, Threads
from dgdeploy.cli.prediction_printer import OutputFormat, PredictionPrinter
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import escape_filename, format_count

if TYPE_CHECKING:
    from dgdeploy.workflows._predict import PredictionStream

logger = logging.getLogger(__name__)

app = Typer()


@app.command(rich_help_panel="Data")
def predict(
    model: Annotated[Path, Argument(help="A model file, as a path or a name in the latest run.")],
    paths: Annotated[
        list[Path] | None, Argument(help="Image files, directories of them, or video files.")
    ] = None,
    camera: Annotated[
        str | None, Option(help="A camera's number or device, or a live stream's URL.")
    ] = None,
    camera_option: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="An FFmpeg option, as in video_size=640x480. Repeatable."),
    ] = None,
    keep_stale: Annotated[
        bool,
        Option("--keep-stale", help="Also classify camera frames that arrive during inference."),
    ] = False,
    backend: BackendName = None,
    threads: Threads = None,
    bit_depth: Annotated[int | None, Option(help="The bits in use in 16-bit images.")] = None,
    unfamiliar: Annotated[
        bool, Option("--unfamiliar", help="Also flag out-of-distribution images.")
    ] = False,
    top_k: Annotated[
        int | None, Option(min=1, help="Print this many of the most probable classes.")
    ] = None,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Classify images, videos or a camera. Unreadable files are reported and skipped."""
    if as_csv and json:
        raise DgdeployError("Choose --csv or --json, not both.")
    if not paths and camera is None:
        raise DgdeployError("Pass image or video files, a directory, or --camera.")
    stream = workflows.predict(
        model,
        paths or (),
        camera=camera,
        camera_options=_parse_camera_options(camera_option or []),
        keep_stale=keep_stale,
        backend=backend,
        threads=threads,
        bit_depth=bit_depth,
    )
    output_format: OutputFormat = "json" if json else "csv" if as_csv else "table"
    printer = PredictionPrinter(stream.card, output_format, unfamiliar, top_k, stream.has_frames)
    with closing(stream):
        if camera is None:
            _print_file_results(stream, printer)
        else:
            _print_camera_results(stream, printer)


def _parse_camera_options(assignments: list[str]) -> dict[str, str]:
    options = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not key or not separator:
            raise DgdeployError(f"--camera-option takes KEY=VALUE, got '{assignment}'.")
        options[key] = value
    return options


def _print_file_results(stream: "PredictionStream", printer: PredictionPrinter) -> None:
    results = chain(list(islice(stream, 1)), stream)  # fail before any heading is printed
    printer.print_heading()
    failure_count = 0
    for source, result in results:
        if isinstance(result, DgdeployError):
            failure_count += 1
            logger.error(f"Error: {escape_filename(str(result))}")
        else:
            printer.print_row(source, result)
    if failure_count:
        logger.error(f"{format_count(failure_count, 'file')} could not be read.")
        raise Exit(2)


def _print_camera_results(stream: "PredictionStream", printer: PredictionPrinter) -> None:
    """Print and flush each row, until the stream ends or Ctrl-C stops it."""
    row_count = 0
    frame_count = 0
    try:
        for position, prediction in stream:
            assert not isinstance(position, Path)
            assert not isinstance(prediction, DgdeployError)
            if not row_count:
                printer.print_heading()
            row_count += 1
            frame_count = position.index + 1
            printer.print_row(position, prediction)
            sys.stdout.flush()
    except KeyboardInterrupt:
        pass  # the normal end for a camera
    logger.info(f"Classified {row_count:,} of {format_count(frame_count, 'frame')}.")
