"""The `report` workflow: a run's results as one HTML page, for a release review."""

from pathlib import Path

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.resolve import find_run
from dgdeploy.artifacts.run import Run
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.benchmark import generate_camera_frame, rank_files
from dgdeploy.evaluation.history import list_file_statuses
from dgdeploy.evaluation.reports.html import render_report
from dgdeploy.evaluation.reports.page import check_html_suffix, check_replaceable
from dgdeploy.utils.filesystem import write_file

# The pages of earlier releases also have this policy, but no generator tag.
_PAGE_SIGNATURE = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def report(
    run: Run | PathLike | None = None,
    *,
    out: PathLike | None = None,
    images: bool = True,
    seconds: float = 1,
    data: PathLike | None = None,
) -> Path:
    """Write one self-contained HTML page on a run's model files.

    The page shows the checkpoint's accuracy, errors and training curves, the verdicts that
    `export`, `build` and `verify` have logged, and each file's latency, which is measured now.

    Args:
        run: A run or its directory. By default, the latest run.
        out: The HTML file to write. By default, `report.html` in the run directory.
        images: Embed the most confident errors, and the images whose predictions changed. They
            are the user's data.
        seconds: The duration of each latency measurement.
        data: The directory of the run's images, if they have moved.

    Returns:
        The path of the page.

    Raises:
        DgdeployError: If `out` is not an HTML path or holds an unrelated file, or the run has
            no model files.
    """
    run = find_run(run)
    output_path = Path(out) if out else run.report_path
    check_html_suffix(output_path)
    if output_path != run.report_path:
        check_replaceable(output_path, _PAGE_SIGNATURE)
    files = list_file_statuses(run)
    if not files:
        raise DgdeployError(f"{run.directory} has no model files yet. Run `dgdeploy export` first.")
    timings = rank_files(run, [generate_camera_frame()], seconds)
    write_file(output_path, render_report(run, files, timings, images, data).encode())
    return output_path
