"""The interface of a backend, which maps a uint8 batch to logits and embeddings."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple, get_args

import numpy as np

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.errors import DgdeployError, ImageError, ModelError
from dgdeploy.runtime.card import ModelCard, Precision
from dgdeploy.runtime.cuda.device_frame import CudaArray
from dgdeploy.runtime.image_decode import Channels

THROUGHPUT_BATCH_SIZE = 4
"""The batch size for `infer_throughput` on a CPU. A batch amortizes the reads of the weights."""


class Outputs(NamedTuple):
    """The logits and embeddings of a batch, one per image. The caller owns both arrays."""

    logits: FloatArray
    embedding: FloatArray


class Backend(ABC):
    """An open model file. `infer` and `infer_throughput` are thread-safe."""

    name: ClassVar[str]
    suffix: ClassVar[str] = ".onnx"
    precisions: ClassVar[tuple[Precision, ...]] = get_args(Precision)
    on_gpu: ClassVar[bool] = False

    card: ModelCard
    version: str
    """The library that runs the model, with its version."""
    device: str
    batch_size: int = 1
    """The preferred batch size for a stream of images. `infer` accepts any size."""

    @abstractmethod
    def __init__(self, path: Path, threads: int | None) -> None:
        """Open the model file at `path` with `threads` CPU threads, or raise `DgdeployError`."""

    @classmethod
    @abstractmethod
    def get_unavailable_reason(cls) -> str | None:
        """Return why this machine cannot run the backend, with the fix, or None if it can."""

    @abstractmethod
    def infer(self, batch: ImageArray) -> Outputs:
        """Run inference on `batch` (uint8, NHWC): RGB pixels, or a frame file's frames.

        Raises:
            DgdeployError: `batch` is malformed, the backend is closed, or the device failed.
        """

    def infer_throughput(self, batch: ImageArray) -> Outputs:
        """Run inference on `batch` with one intra-op thread, for concurrent callers.

        On a CPU, one small batch per core has a higher throughput than all cores on one image. The
        first call may create a second session.
        """
        return self.infer(batch)

    def infer_cuda_array(self, array: CudaArray, channels: Channels) -> Outputs:
        """Run inference on one frame in GPU memory, whose channel order is `channels`.

        Raises:
            ImageError: The backend or the model does not take `array`.
            DgdeployError: The backend is closed, or the device failed.
        """
        raise ImageError(
            f"Cannot read a {type(array).__name__} on the GPU with the {self.name} backend. Pass a "
            "NumPy array, or use a TensorRT engine that was built from model.frame.onnx."
        )

    @property
    def throughput_batch_size(self) -> int:
        """The preferred batch size for `infer_throughput`. A batch of frames exceeds the cache."""
        return self.batch_size if self.on_gpu or self.card.frame else THROUGHPUT_BATCH_SIZE

    @abstractmethod
    def close(self) -> None:
        """Free the backend's resources. Later calls to `close` have no effect."""

    def _check_batch(self, batch: ImageArray) -> None:
        """Reject a batch that NumPy would silently cast or broadcast into an input buffer."""
        image_shape = self.card.max_input_shape
        if self.card.frame and batch.ndim == 4:
            image_shape = (*self.card.frame.fit_shape(*batch.shape[1:3]), 3)
        if batch.dtype != np.uint8 or batch.shape[1:] != image_shape or not batch.size:
            raise DgdeployError(
                f"A batch must be one or more uint8 images of shape {image_shape}, "
                f"got {batch.dtype} of shape {batch.shape}."
            )


def make_closed_error() -> ModelError:
    """Return the error for a call that follows `close`, on this thread or another."""
    return ModelError("This model is closed. Open it again.")
