"""A frame in GPU memory, described by the CUDA Array Interface (versions 0 to 3)."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from dgdeploy.errors import ImageError, ModelError
from dgdeploy.runtime.card import ModelCard
from dgdeploy.runtime.cuda.driver import GPU_ORDINAL, call_driver
from dgdeploy.runtime.frame import MAX_FRAME_SIDE
from dgdeploy.runtime.image_decode import Channels

_FIRST_VERSION_WITH_STREAM = 3


class CudaArray(Protocol):
    """An array in GPU memory, such as a PyTorch tensor or a CuPy array."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


def is_cuda_array(image: object) -> bool:
    """Return whether `image` is a `CudaArray`."""
    return hasattr(image, "__cuda_array_interface__")


class DeviceFrame(NamedTuple):
    """A uint8 HWC frame in GPU memory, whose rows are contiguous. It does not own the memory."""

    address: int
    shape: tuple[int, int, int]
    row_pitch: int
    """The distance between the starts of two rows, in bytes."""
    stream: int | None
    """The stream on which the frame may still be written."""
    is_stream_known: bool
    """False for an interface before version 3, such as PyTorch's: any stream may be writing."""

    def wait_until_readable(self) -> None:
        """Block until the frame's producer has written it. It needs an active CUDA context.

        Raises:
            ImageError: The frame is not on the engine's GPU.
        """
        from cuda.bindings import driver

        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            ordinal = call_driver(driver.cuPointerGetAttribute, attribute, self.address)
        except ModelError as error:
            if "CUDA_ERROR_INVALID_VALUE" not in str(error):
                raise
            raise _make_error(f"its address {self.address:#x} is not CUDA memory") from error
        if ordinal != GPU_ORDINAL:
            raise _make_error(
                f"it is on GPU {ordinal}, and the engine is on GPU {GPU_ORDINAL}. Move it, or "
                "select the GPU with CUDA_VISIBLE_DEVICES"
            )
        if not self.is_stream_known:
            call_driver(driver.cuCtxSynchronize)
        elif self.stream is not None:  # 1 and 2 are the default streams, for the driver too
            call_driver(driver.cuStreamSynchronize, self.stream)


def describe_device_frame(array: CudaArray, card: ModelCard, channels: Channels) -> DeviceFrame:
    """Validate `array` as the input of a model. No conversion is possible without a host copy.

    Args:
        array: The frame.
        card: The model's card.
        channels: The channel order of `array`.

    Raises:
        ImageError: The model is not a frame file, or `array` has another dtype, size, channel
            order or memory layout than the model takes.
    """
    if card.frame is None:
        raise _make_error(
            "this engine takes preprocessed pixels. Build one from model.frame.onnx, which "
            "`dgdeploy export --frame-size` writes"
        )
    interface = array.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    shape = tuple(interface["shape"])
    if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or 0 in shape:
        raise _make_error(f"it must be uint8 of shape (height, width, 3), got {dtype} of {shape}")
    height, width, _ = shape
    if card.frame.fit_shape(height, width) != (height, width) or channels != card.frame.channels:
        limit = "" if card.frame.size else f" up to {MAX_FRAME_SIDE}x{MAX_FRAME_SIDE}"
        raise _make_error(
            f"it is {width}x{height} with channels={channels!r}, and the engine takes "
            f"{card.frame.describe_frames()}{limit}"
        )
    if interface.get("mask") is not None:
        raise _make_error("it has a mask")
    if interface.get("stream") == 0:
        raise _make_error("its stream is 0, which the CUDA Array Interface disallows")
    return DeviceFrame(
        address=interface["data"][0],
        shape=(height, width, 3),
        row_pitch=_get_row_pitch(interface.get("strides"), height, width),
        stream=interface.get("stream"),
        is_stream_known=interface["version"] >= _FIRST_VERSION_WITH_STREAM,
    )


def _get_row_pitch(strides: tuple[int, ...] | None, height: int, width: int) -> int:
    row_size = 3 * width
    if strides is None:
        return row_size
    # The stride of an axis of length 1 is arbitrary.
    row_pitch = strides[0] if height > 1 else row_size
    pixel_stride = strides[1] if width > 1 else 3
    if row_pitch < row_size or pixel_stride != 3 or strides[2] != 1:
        raise _make_error(
            f"its strides are {tuple(strides)}, and each row must be contiguous, as in "
            f"({row_size}, 3, 1). Pass tensor.contiguous() or cupy.ascontiguousarray(array)"
        )
    return row_pitch


def _make_error(reason: str) -> ImageError:
    return ImageError(f"Cannot read the frame on the GPU: {reason}.")
