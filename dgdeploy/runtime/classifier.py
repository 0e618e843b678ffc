"""The public inference API."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, cast, overload

import numpy as np

from dgdeploy.array_types import FloatArray, ImageArray
from dgdeploy.errors import DgdeployError, ImageError, ModelError
from dgdeploy.runtime.backends import open_backend
from dgdeploy.runtime.backends.base import Backend, Outputs
from dgdeploy.runtime.cuda.device_frame import CudaArray, is_cuda_array
from dgdeploy.runtime.frame import to_frame
from dgdeploy.runtime.image_decode import Channels, ImageInput
from dgdeploy.runtime.image_source import (
    PendingImage,
    capture_image,
    check_source,
    is_finished_collection,
    is_thread_bound,
    load_image,
)
from dgdeploy.runtime.pixels import discard_unconfirmed_depth, set_bit_depth, to_pixels
from dgdeploy.runtime.postprocess import Prediction, build_prediction
from dgdeploy.runtime.streaming import BatchReader, CollectionReader, PrefetchReader, map_batches
from dgdeploy.runtime.system_info import count_usable_cores

ClassifierInput = ImageInput | CudaArray
_ImageOutput = tuple[FloatArray, FloatArray] | ImageError  # the logits and the embedding
_CapturedImage = PendingImage | Outputs  # a frame on the GPU is classified at once
# For this many images or fewer, the second session of `infer_throughput` costs more than it saves.
_MAX_SHORT_STREAM_LENGTH = 100
_WORKERS_PER_CORE = 3  # with fewer, a core is idle while all workers wait for inference
_MAX_WORKER_COUNT = 32


class Classifier:
    """Classifies images with an exported model. An instance is thread-safe.

    Args:
        path: A file that `dgdeploy export` or `dgdeploy build` wrote, or a bundle or run
            directory, which selects its `model.onnx`.
        backend: The backend's name. By default, the fastest installed backend on which the file
            passed its parity check.
        threads: The number of CPU threads for inference. By default, the usable cores.
        cuda_graphs: Launch a TensorRT engine's kernels as one CUDA graph, which reduces the launch
            overhead of small models. An ONNX file rejects this option.
        bit_depth: The number of significant bits in uint16 images, from 8 to 16. By default, the
            card's.

    Attributes:
        card: The model card.
        classes: The class names, in the order of `Prediction.probabilities`.
        backend: The name of the backend in use.

    Raises:
        ModelError: The model cannot be opened with these arguments on this machine.
        DgdeployError: `bit_depth` is out of range.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        backend: str | None = None,
        threads: int | None = None,
        *,
        cuda_graphs: bool = False,
        bit_depth: int | None = None,
    ) -> None:
        path = Path(path)
        if path.is_dir():
            path /= "model.onnx"
        try:
            backend_instance = open_backend(path, backend, threads, cuda_graphs=cuda_graphs)
        except DgdeployError as error:
            raise ModelError(str(error)) from error
        self._backend_instance: Backend | None = backend_instance
        self._threads = threads
        self._preprocess_config = discard_unconfirmed_depth(backend_instance.card.pixels)
        if bit_depth is not None:
            self._preprocess_config = set_bit_depth(self._preprocess_config, bit_depth)
        self.card = backend_instance.card
        self.classes = backend_instance.card.classes
        self.backend = backend_instance.name

    def predict(self, image: ClassifierInput, channels: Channels = "rgb") -> Prediction:
        """Classify one image.

        Args:
            image: A path, an encoded file as bytes or a binary file object, a PIL image, or a
                uint8 or uint16 array that is grayscale or HWC. An engine that was built from a
                frame file also takes a uint8 HWC array with `__cuda_array_interface__`.
            channels: The channel order of an array. Other inputs ignore it.

        Returns:
            The predicted class, the probability of each class, and whether it needs review.

        Raises:
            ImageError: `image` cannot be read.
            ModelError: The model or the device failed.
        """
        logits, embedding = self._infer_image(image, channels)
        return self._build_prediction(logits[0], embedding[0])

    def embed(self, image: ClassifierInput, channels: Channels = "rgb") -> FloatArray:
        """Return the backbone's pooled features for one image, as a vector.

        The arguments and exceptions are those of `predict`.
        """
        return self._infer_image(image, channels).embedding.reshape(-1)

    @overload
    def predict_many(
        self,
        images: Iterable[ClassifierInput],
        channels: Channels = ...,
        *,
        errors: Literal["raise"] = ...,
        prefetch: bool = ...,
    ) -> Iterator[Prediction]: ...

    @overload
    def predict_many(
        self,
        images: Iterable[ClassifierInput],
        channels: Channels = ...,
        *,
        errors: Literal["yield"],
        prefetch: bool = ...,
    ) -> Iterator[Prediction | ImageError]: ...

    def predict_many(
        self,
        images: Iterable[ClassifierInput],
        channels: Channels = "rgb",
        *,
        errors: Literal["raise", "yield"] = "raise",
        prefetch: bool = True,
    ) -> Iterator[Prediction | ImageError]:
        """Classify images in order, overlapping decoding with inference.

        Args:
            images: A collection, or a source that may block and may reuse its buffer or path.
            channels: The channel order of arrays.
            errors: With "yield", an unreadable image yields its error instead of raising it.
            prefetch: With False, `images` is iterated on the calling thread, and only after the
                previous prediction has been consumed.

        Yields:
            One result for each image. No result waits for `images` to produce a later item.

        Raises:
            ImageError: An image cannot be read, and `errors` is "raise".
            ModelError: The model or the device failed.
        """
        check_source(images)
        if errors not in ("raise", "yield"):
            raise DgdeployError(f"errors must be 'raise' or 'yield', got {errors!r}.")
        with closing(self._infer_source(images, channels, prefetch)) as outputs:
            for output in outputs:
                if not isinstance(output, ImageError):
                    logits, embedding = output
                    yield self._build_prediction(logits, embedding)
                elif errors == "yield":
                    yield output
                else:
                    raise output

    def close(self) -> None:
        """Free the model. Later calls to `close` have no effect."""
        backend_instance = self._backend_instance
        self._backend_instance = None
        if backend_instance:
            backend_instance.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def backend_instance(self) -> Backend:
        """The `Backend` object, for timing inference without preprocessing."""
        if self._backend_instance is None:
            raise ModelError("This Classifier is closed. Open a new one.")
        return self._backend_instance

    def _preprocess_image(self, image: ImageInput, channels: Channels) -> ImageArray:
        """Return the model's input. A frame file's may share memory with `image`."""
        if self.card.frame:
            return to_frame(image, self.card.frame, self._preprocess_config, channels)
        return to_pixels(image, self._preprocess_config, channels)

    def _infer_image(self, image: ClassifierInput, channels: Channels) -> Outputs:
        if is_cuda_array(image):
            with _convert_backend_errors(self.backend):
                return self.backend_instance.infer_cuda_array(cast(CudaArray, image), channels)
        pixels = self._preprocess_image(cast(ImageInput, image), channels)
        with _convert_backend_errors(self.backend):
            return self.backend_instance.infer(pixels[None])

    def _infer_source(
        self, images: Iterable[ClassifierInput], channels: Channels, prefetch: bool
    ) -> Generator[_ImageOutput, None, None]:
        backend = self.backend_instance
        core_count = self._threads or count_usable_cores()
        semaphore = threading.Semaphore(core_count)
        is_finished = is_finished_collection(images)

        def preprocess_to_owned_array(image: ImageInput) -> ImageArray:
            pixels = self._preprocess_image(image, channels)
            is_shared = isinstance(image, np.ndarray) and np.may_share_memory(image, pixels)
            return pixels.copy() if is_shared else pixels

        def capture_input(image: ClassifierInput) -> _CapturedImage:
            if not is_cuda_array(image):
                return capture_image(
                    cast(ImageInput, image), preprocess_to_owned_array, not is_finished
                )
            # The source may reuse a GPU buffer, and its default stream belongs to this thread.
            try:
                return self._infer_image(image, channels)
            except ImageError as error:
                return error

        def infer_batch(batch: list[_CapturedImage], is_throughput: bool) -> list[_ImageOutput]:
            loaded_images = [
                (image.logits[0], image.embedding[0])
                if isinstance(image, Outputs)
                else load_image(image, preprocess_to_owned_array)
                for image in batch
            ]
            arrays = [image for image in loaded_images if isinstance(image, np.ndarray)]
            infer = backend.infer_throughput if is_throughput else backend.infer
            outputs: Iterator[tuple[FloatArray, FloatArray]] = iter(())
            if arrays:
                with semaphore, _convert_backend_errors(self.backend):
                    logits, embeddings = infer(np.stack(arrays))
                    outputs = zip(logits, embeddings, strict=True)
            return [
                next(outputs) if isinstance(image, np.ndarray) else image for image in loaded_images
            ]

        iterator = iter(images)
        reader: BatchReader[_CapturedImage]
        if prefetch and is_finished:
            is_long = len(cast(Sized, images)) > _MAX_SHORT_STREAM_LENGTH
            latency_count = 0 if is_long else _MAX_SHORT_STREAM_LENGTH
            reader = CollectionReader(map(capture_input, iterator))
        else:
            # A generator acquires its resources with the first item, so it is inspected after that.
            for index, image in enumerate(iterator):
                yield from infer_batch([capture_input(image)], is_throughput=False)
                if prefetch and index == 0 and not is_thread_bound(iterator):
                    break
            else:
                return
            latency_count = _MAX_SHORT_STREAM_LENGTH
            reader = PrefetchReader(
                map(capture_input, iterator), capacity=2 * backend.throughput_batch_size
            )
        yield from map_batches(
            infer_batch,
            reader,
            latency_batch_size=backend.batch_size,
            throughput_batch_size=backend.throughput_batch_size,
            latency_count=latency_count,
            worker_count=min(_WORKERS_PER_CORE * core_count, _MAX_WORKER_COUNT),
        )

    def _build_prediction(self, logits: FloatArray, embedding: FloatArray) -> Prediction:
        if not np.isfinite(logits).all():
            raise ModelError(
                f"The model's output is not finite on {self.backend}. "
                "Run `dgdeploy verify` on this device, or use the fp32 file."
            )
        return build_prediction(logits, embedding, self.card)


@contextmanager
def _convert_backend_errors(backend_name: str) -> Iterator[None]:
    """Raise any failure of inference as `ModelError`. The libraries share no exception class."""
    try:
        yield
    except (ModelError, ImageError):
        raise
    except Exception as error:
        raise ModelError(f"Inference failed on backend '{backend_name}': {error}") from error
