"""The model card: the metadata that a program needs to use a model file."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import quote_argument
from dgdeploy.runtime.format_version import check_format_version, decode_format_version
from dgdeploy.runtime.frame import MAX_FRAME_SIDE, FrameConfig
from dgdeploy.runtime.onnx_metadata import has_external_data, read_metadata
from dgdeploy.runtime.ood import OodDetector
from dgdeploy.runtime.pixels import PreprocessConfig

# Format 2 adds `calibration`, `pixels.is_16_bit` and a null `pixels.bit_depth`. Format 1 is a
# subset of it. Format 3 adds `frame`. Only a frame file states it, so that an older release, which
# cannot run that file, refuses it and still reads the others.
CARD_FORMAT_VERSION = 3
IMAGE_FILE_FORMAT_VERSION = 2
METADATA_KEY = "dgdeploy"
LABELS_METADATA_KEY = "labels"
INPUT_NAME = "image"
FRAME_INPUT_NAME = "frame"
PROBABILITIES_NAME = "probabilities"
LOGITS_NAME = "logits"
EMBEDDING_NAME = "embedding"

Precision = Literal["fp32", "fp16", "int8", "int8-trt"]
Builder = Literal["tensorrt", "tensorrt_rtx"]


class Provenance(msgspec.Struct, frozen=True):
    """The run, checkpoint and dgdeploy release that produced a model."""

    run: str
    checkpoint_sha256: str
    backbone: str
    method: str
    domains: tuple[str, ...]
    held_out: tuple[str, ...]
    dgdeploy: str
    adapted_hashes: bytes = b""
    """The content hashes of the frames that the model adapted on, as little-endian uint64."""


class Calibration(msgspec.Struct, frozen=True, kw_only=True):
    """The review thresholds that `calibrate` fitted on a site's images, and their targets."""

    id: str
    """Identifies the calibration's images in the run."""
    site: str
    """The name of the directory, manifest or recipe that listed the images."""
    image_count: int
    recall: dict[str, float] = {}
    """The recall target of each class that has one, from 0 to 1."""
    max_error: float | None = None
    """The maximum error rate among images that are not sent to review, from 0 to 1."""
    review_margins: tuple[Annotated[float, msgspec.Meta(ge=0)], ...] = ()
    """One threshold for each class, or none if only the temperature was fitted.

    An image needs review if the predicted class's logit exceeds another class's logit by less than
    that other class's margin. The logits are not divided by the temperature.
    """
    review_rate: float = 0.0
    """The fraction of the calibration images that need review."""


class ModelCard(msgspec.Struct, frozen=True):
    """A model's classes, preprocessing, precision and provenance."""

    classes: tuple[str, ...]
    pixels: PreprocessConfig
    precision: Precision
    provenance: Provenance
    backends: tuple[str, ...] = ()
    """The backends on which `export` ran the parity check and the file did not fail."""
    temperature: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    """The divisor of the logits before the softmax."""
    ood_detector: OodDetector | None = msgspec.field(name="familiarity", default=None)
    format: int = IMAGE_FILE_FORMAT_VERSION
    calibration: Calibration | None = None
    """None if `temperature` was fitted on source validation, and not by `calibrate`."""
    frame: FrameConfig | None = None
    """The input of a frame file, whose graph applies `pixels`. None for any other file."""

    def __post_init__(self) -> None:
        if len(self.review_margins) not in (0, len(self.classes)):
            raise ValueError(
                f"review_margins has {len(self.review_margins)} values for "
                f"{len(self.classes)} classes"
            )

    @property
    def review_margins(self) -> tuple[float, ...]:
        """The calibration's review thresholds. Empty if the model sends no image to review."""
        return self.calibration.review_margins if self.calibration else ()

    @property
    def input_name(self) -> str:
        """The name of the graph's input."""
        return FRAME_INPUT_NAME if self.frame else INPUT_NAME

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The height, width and channel count of one input. None if it may have any size."""
        if self.frame is None:
            return (self.pixels.height, self.pixels.width, 3)
        if self.frame.size is None:
            return None
        width, height = self.frame.size
        return (height, width, 3)

    @property
    def max_input_shape(self) -> tuple[int, int, int]:
        """The shape of the largest input that the runtime passes to the model."""
        return self.input_shape or (MAX_FRAME_SIDE, MAX_FRAME_SIDE, 3)

    def with_frame(self, frame: FrameConfig) -> "ModelCard":
        """Return the card of this model's frame file."""
        return msgspec.structs.replace(self, frame=frame, format=CARD_FORMAT_VERSION)

    def format_labels(self) -> str:
        """Return the class names, one per line. A line break in a name becomes a space."""
        return "".join(" ".join(name.splitlines()) + "\n" for name in self.classes)


class EngineMetadata(msgspec.Struct, frozen=True):
    """The content of the `.plan.json` file that accompanies a TensorRT engine."""

    card: ModelCard
    plan_sha256: str
    """The hash of the engine that this metadata describes."""
    onnx: str
    """The name of the ONNX file that the engine was built from."""
    onnx_sha256: str
    builder: Builder
    builder_version: str
    max_batch: Annotated[int, msgspec.Meta(ge=1)]
    gpu: str | None
    compute_capability: str | None
    """None if TensorRT-RTX built the engine without a GPU, for its default targets."""
    verdict: Literal["unverified", "pass", "unproven", "fail"] = "unverified"
    """The result of the parity check when the engine was built."""
    format: int = IMAGE_FILE_FORMAT_VERSION

    @property
    def rebuild_hint(self) -> str:
        """The last sentence of an error about an unusable engine."""
        command = f"dgdeploy build {quote_argument(self.onnx)}"
        if self.builder == "tensorrt_rtx":
            command += " --rtx"
        return f"Rebuild the engine on this machine with `{command}`."


def get_engine_metadata_path(engine_path: Path) -> Path:
    """Return the path of the metadata file for the TensorRT engine at `engine_path`."""
    return engine_path.with_name(engine_path.name + ".json")


def read_engine(path: Path) -> tuple[bytes, EngineMetadata]:
    """Read the TensorRT engine at `path` and its metadata file.

    Returns:
        The serialized engine and its metadata.

    Raises:
        DgdeployError: A file is unreadable, damaged or of a newer format, or the engine's hash
            differs from the hash in the metadata.
    """
    metadata_path = get_engine_metadata_path(path)
    hint = "Copy the engine and its metadata file together, or run `dgdeploy build` again."
    try:
        serialized_engine = path.read_bytes()
        content = metadata_path.read_bytes()
        check_format_version(decode_format_version(content), CARD_FORMAT_VERSION, metadata_path)
        metadata = msgspec.json.decode(content, type=EngineMetadata)
    except OSError as error:
        raise DgdeployError(f"Cannot read {error.filename}: {error.strerror}. {hint}") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise DgdeployError(f"{metadata_path} is damaged ({error}). {hint}") from error
    if hashlib.sha256(serialized_engine).hexdigest() != metadata.plan_sha256:
        raise DgdeployError(
            f"{path} is truncated or modified, or {metadata_path.name} describes another engine. "
            f"{metadata.rebuild_hint}"
        )
    return serialized_engine, metadata


def read_card(path: Path) -> ModelCard:
    """Read the model card of a model file. Every backend calls this before it loads an ONNX file.

    Args:
        path: An ONNX file, or a TensorRT engine that has its metadata file in the same directory.

    Raises:
        DgdeployError: The file is unreadable or damaged, has no card, has a card of a newer
            format, or refers to external weight files.
    """
    if path.suffix == ".plan":
        return read_engine(path)[1].card
    try:
        with path.open("rb") as file:
            content = read_metadata(file).get(METADATA_KEY.encode())
            uses_external_data = has_external_data(file)
        if uses_external_data:
            raise DgdeployError(
                f"{path} takes weights from other files, which dgdeploy never reads. "
                "Make one self-contained file with `dgdeploy export`."
            )
        if content is None:
            raise DgdeployError(f"{path} has no model card. Make it with `dgdeploy export`.")
        check_format_version(decode_format_version(content), CARD_FORMAT_VERSION, path)
        return msgspec.json.decode(content, type=ModelCard)
    except OSError as error:
        raise DgdeployError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DgdeployError(
            f"{path} is not an ONNX model, or is damaged ({error}). Copy or export it again."
        ) from error
