"""Build engines with TensorRT 10.3 or later, or with TensorRT-RTX."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import onnx
from google.protobuf.message import DecodeError

from dgdeploy.errors import DgdeployError
from dgdeploy.export.trt_compatibility import find_unsupported_quantization
from dgdeploy.export.trt_progress import build_with_progress
from dgdeploy.formatting import format_truncated_list
from dgdeploy.runtime.card import (
    IMAGE_FILE_FORMAT_VERSION,
    Builder,
    EngineMetadata,
    ModelCard,
    read_card,
)
from dgdeploy.runtime.cuda.driver import Gpu, find_gpu, get_gpu_unavailable_reason
from dgdeploy.runtime.trt.library import TensorRTLibrary, get_extra_name, load_library
from dgdeploy.utils import filesystem

logger = logging.getLogger(__name__)

_BYTES_PER_MIB = 2**20
_TYPICAL_FRAME_SHAPE = (1080, 1920, 3)


def build_engine(
    model_path: Path, builder_name: Builder, *, max_batch: int, workspace: int
) -> tuple[bytes, EngineMetadata]:
    """Build a strongly typed engine, whose precisions are those of the ONNX file.

    Args:
        model_path: An ONNX file with a model card.
        builder_name: The library to build with. TensorRT-RTX does not need a GPU.
        max_batch: The largest batch size that the engine accepts.
        workspace: The temporary memory, in MiB, that any one layer may use.

    Returns:
        The serialized engine and its metadata.

    Raises:
        DgdeployError: The file is corrupt or unsupported, the GPU or the library is unavailable,
            or the build fails.
    """
    card = read_card(model_path)
    onnx_bytes = model_path.read_bytes()
    model = _parse_supported_model(onnx_bytes, model_path)
    is_rtx = builder_name == "tensorrt_rtx"
    gpu_unavailable_reason = get_gpu_unavailable_reason(get_extra_name(builder_name))
    if gpu_unavailable_reason and not is_rtx:
        raise DgdeployError(
            f"TensorRT builds on the GPU that will run the engine. {gpu_unavailable_reason} "
            "To build on another machine, copy a bundle there from `dgdeploy pack`."
        )
    library = load_library(builder_name)
    gpu = None if gpu_unavailable_reason else find_gpu()
    if gpu:
        library.check_driver(gpu)

    trt = library.trt
    builder = library.create_with_logger(trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)  # it owns the weights until the build ends
    if not parser.parse(model.SerializeToString()) or not network.num_outputs:
        raise DgdeployError(
            f"{library.display_name} cannot read {model_path}. {_format_parser_errors(parser)} "
            "Upgrade TensorRT, or train with another model.backbone."
        )
    config = _create_builder_config(library, builder, card, max_batch, workspace)
    if is_rtx and gpu:
        _set_compute_capability(library, config, gpu)
    # TensorRT-RTX times no kernels during the build: it compiles them when the engine is loaded.
    with _use_timing_cache(library, config, gpu) if gpu and not is_rtx else nullcontext():
        build = partial(builder.build_serialized_network, network, config)
        result = build_with_progress(trt, config, f"Building with {library.display_name}", build)
        hint = "If it ran out of memory, change --workspace or lower --max-batch."
        engine_bytes = bytes(library.check_result(result, f"build {model_path.name}", hint))
    return engine_bytes, EngineMetadata(
        card=msgspec.structs.replace(card, backends=()),
        plan_sha256=hashlib.sha256(engine_bytes).hexdigest(),
        onnx=model_path.name,
        onnx_sha256=hashlib.sha256(onnx_bytes).hexdigest(),
        builder=builder_name,
        builder_version=library.version,
        max_batch=max_batch,
        gpu=gpu.name if gpu else None,
        compute_capability=gpu.compute_capability if gpu else None,
        format=max(card.format, IMAGE_FILE_FORMAT_VERSION),
    )


def _parse_supported_model(onnx_bytes: bytes, path: Path) -> onnx.ModelProto:
    """Decode the contents of `path`, and reject quantization that TensorRT does not support."""
    try:
        model = onnx.load_model_from_string(onnx_bytes)
    except DecodeError as error:
        raise DgdeployError(f"{path} is damaged ({error}). Copy or export it again.") from error
    if description := find_unsupported_quantization(model):
        raise DgdeployError(
            f"{path.name} has {description}, which TensorRT rejects or computes incorrectly. "
            "For int8, build from model.int8-trt.onnx, which `dgdeploy export --int8` writes."
        )
    return model


def _format_parser_errors(parser: Any) -> str:
    """Return the errors of `parser` as one sentence, without the text of C++ assertions."""
    messages = []
    for error in map(parser.get_error, range(parser.num_errors)):
        reason = re.sub(r"^Assertion failed: .*?: |^.*&& ", "", error.desc()).strip('" .\n')
        if reason.startswith("Plugin not found"):
            messages.append(f"It has no operator {error.node_operator()}")
        elif error.node_name():
            messages.append(f"At {error.node_operator()} '{error.node_name()}': {reason}")
        else:
            messages.append(reason)
    if not messages:
        return "The graph has no outputs."
    unique_messages = dict.fromkeys(messages)
    return f"{format_truncated_list(unique_messages, 3)}."


def _create_builder_config(
    library: TensorRTLibrary, builder: Any, card: ModelCard, max_batch: int, workspace_mib: int
) -> Any:
    """Return an `IBuilderConfig` for batch sizes from 1 to `max_batch`, optimized for 1."""
    trt = library.trt
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_mib * _BYTES_PER_MIB)
    config.clear_flag(trt.BuilderFlag.TF32)  # the file's fp32 layers must run in full fp32
    min_shape = (1, *(card.input_shape or (1, 1, 3)))
    optimal_shape = (1, *(card.input_shape or _TYPICAL_FRAME_SHAPE))
    profile = builder.create_optimization_profile()
    profile.set_shape(card.input_name, min_shape, optimal_shape, (max_batch, *card.max_input_shape))
    profile_index = config.add_optimization_profile(profile)
    library.check_result(profile_index >= 0, f"accept a batch size of {max_batch}")
    return config


def _set_compute_capability(library: TensorRTLibrary, config: Any, gpu: Gpu) -> None:
    """Make TensorRT-RTX build for `gpu`, which its default targets may not include."""
    name = "SM" + gpu.compute_capability.replace(".", "")
    if not hasattr(library.trt.ComputeCapability, name):
        raise DgdeployError(
            f"{library.display_name} does not support {gpu.name}. Build without --rtx."
        )
    config.num_compute_capabilities = 1
    target = getattr(library.trt.ComputeCapability, name)
    library.check_result(config.set_compute_capability(target, 0), f"target {gpu.name}")


@contextmanager
def _use_timing_cache(library: TensorRTLibrary, config: Any, gpu: Gpu) -> Iterator[None]:
    """Attach the kernel timings of earlier builds to `config`, and save them after the block."""
    name = re.sub(r"[^\w.]+", "-", f"{library.version} {gpu.name}")
    path = filesystem.get_cache_directory() / "tensorrt" / f"{name}.timings"
    stored_timings = path.read_bytes() if path.is_file() else b""
    for timings in (stored_timings, b""):  # if TensorRT rejects the file, start an empty cache
        cache = config.create_timing_cache(timings)
        is_attached = cache is not None and config.set_timing_cache(cache, False)
        if is_attached:
            break
    library.check_result(is_attached, "create a timing cache")
    yield
    try:
        filesystem.write_file(path, bytes(cache.serialize()))
    except DgdeployError as error:
        logger.warning(f"{error} The next build will time its kernels again.")
