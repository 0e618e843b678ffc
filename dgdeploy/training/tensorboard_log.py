"""A run's metrics as TensorBoard event files, if TensorBoard is installed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from dgdeploy.artifacts.run_metadata import EpochMetrics
from dgdeploy.formatting import summarize_error

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

logger = logging.getLogger(__name__)

MetricsWriter = Callable[[EpochMetrics], None]


@contextmanager
def open_tensorboard_log(directory: Path, start_epoch: int) -> Iterator[MetricsWriter]:
    """Yield a function that writes an epoch's metrics. Without TensorBoard it does nothing.

    Args:
        directory: The directory of the event files. It is created if necessary.
        start_epoch: The number of completed epochs. TensorBoard discards the later epochs that an
            interrupted process wrote, because they are trained again.
    """
    writer_type = _import_summary_writer()
    if writer_type is None:
        yield discard_metrics
        return
    with closing(writer_type(str(directory), purge_step=start_epoch + 1)) as writer:
        yield partial(_write_metrics, writer)


def discard_metrics(metrics: EpochMetrics) -> None:
    """The `MetricsWriter` that writes nothing."""


def _import_summary_writer() -> "type[SummaryWriter] | None":
    if find_spec("tensorboard") is None:
        return None
    try:
        from torch.utils.tensorboard import SummaryWriter
    except Exception as error:  # a mismatched protobuf raises TypeError or its own VersionError
        logger.warning(
            f"TensorBoard is installed, but its import fails: {summarize_error(error)}. "
            "No event files are written."
        )
        return None
    return SummaryWriter


def _write_metrics(writer: "SummaryWriter", metrics: EpochMetrics) -> None:
    scalars = {f"loss/{name}": loss for name, loss in metrics.losses.items()}
    scalars["accuracy/source_validation"] = metrics.validation
    if metrics.held_out is not None:
        scalars["accuracy/held_out"] = metrics.held_out
    scalars["speed/images_per_second"] = metrics.images_per_second
    for tag, value in scalars.items():
        writer.add_scalar(tag, value, metrics.epoch)
    writer.flush()
