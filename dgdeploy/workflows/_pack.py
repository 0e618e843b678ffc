"""The `pack` workflow: a run's model files to a bundle or a Triton model repository."""

from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.bundle import Bundle
from dgdeploy.artifacts.model_directory import ModelDirectory
from dgdeploy.artifacts.resolve import find_run
from dgdeploy.artifacts.run import Run
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.history import ModelFileStatus, Status, list_file_statuses
from dgdeploy.export.triton import write_triton_model
from dgdeploy.runtime.backends import open_backend
from dgdeploy.runtime.card import get_engine_metadata_path, read_engine
from dgdeploy.utils.filesystem import staging_directory

_TRITON_ONNX_MAX_BATCH_SIZE = 8
_ONNX_RUNTIME_BACKENDS = {"cpu", "cuda"}  # Triton runs ONNX files with the same library


class PackResult(msgspec.Struct, frozen=True):
    """The directory that `pack` wrote."""

    directory: Path = msgspec.field(name="folder")
    size: int
    """In bytes."""
    models: list[str]
    """File names in a bundle; model names in a Triton repository."""
    images: bool
    """Whether the directory contains the evaluation images."""
    statuses: dict[str, Status] = {}
    """The status of each packed file, by its name in the run."""
    failed_backends: dict[str, list[str]] = {}
    """The backends on which a packed file has failed. It can be deployed on the others."""
    excluded: dict[str, str] = {}
    """The reason for each file that was not packed, by its name in the run."""


def pack(
    run: Run | PathLike | None = None,
    *,
    out: PathLike | None = None,
    images: bool = True,
    triton: bool = False,
    data: PathLike | None = None,
) -> PackResult:
    """Copy a run's accepted model files to one directory, with the data for the parity check.

    Args:
        run: A run or its directory. By default, the latest run.
        out: A new or empty directory. By default, `bundle` or `triton` in the run directory.
        images: Include the labelled evaluation images, at the model's input size.
        triton: Write a Triton model repository instead of a bundle.
        data: The directory of the run's images, if they have moved.

    Returns:
        The files that were packed, and those that were excluded, with the reasons.

    Raises:
        DgdeployError: If no file can be deployed, or `out` is not empty.
    """
    run = find_run(run)
    files, excluded = _select_model_files(run, triton)
    default_name = "triton" if triton else "bundle"
    output_directory = Path(out) if out else run.directory / default_name
    _check_empty(output_directory)
    resolved_directory = output_directory.resolve()
    with staging_directory(resolved_directory.parent) as temp_directory:
        staged_directory = temp_directory / default_name
        staged_directory.mkdir()
        if triton:
            names = _write_triton_repository(staged_directory, files, run.model())
        else:
            names = _write_bundle(staged_directory, files, run, images, data)
        size = sum(path.stat().st_size for path in staged_directory.rglob("*") if path.is_file())
        if resolved_directory.exists():
            resolved_directory.rmdir()  # Windows cannot rename onto a directory, even an empty one
        staged_directory.rename(resolved_directory)
    return PackResult(
        directory=output_directory,
        size=size,
        models=names,
        images=images and not triton,
        statuses={file.name: file.status for file in files},
        failed_backends={file.name: file.failed_backends for file in files if file.failed_backends},
        excluded=excluded,
    )


def _check_empty(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise DgdeployError(f"{directory} is not empty. Remove it, or choose another --out.")


def _select_model_files(run: Run, triton: bool) -> tuple[list[ModelFileStatus], dict[str, str]]:
    """Return the files to pack, and the reason for each file that cannot be deployed."""
    run.check_finished()
    _check_exported(run)
    selected_files = []
    excluded = {}
    for file in list_file_statuses(run):
        is_rejected = file.path.parent != run.directory
        if not is_rejected and file.card.provenance.checkpoint_sha256 != run.checkpoint_sha256:
            raise DgdeployError(
                f"{file.path} was exported from another run. Move it out of {run.directory}."
            )
        if not file.can_ship:
            excluded[file.name] = " ".join(file.blockers)
        elif triton and _fails_on_onnx_runtime(file):
            excluded[file.name] = "It was not accepted on ONNX Runtime, which Triton uses."
        elif not triton or _is_triton_format(file):
            selected_files.append(file)
    if not selected_files:
        reasons = " ".join(f"{name}: {reason}" for name, reason in excluded.items())
        raise DgdeployError(f"No model file in {run.directory} can ship. {reasons}")
    return selected_files, excluded


def _check_exported(run: Run) -> None:
    fp32_path = run.model()
    if fp32_path.is_file():
        return
    if run.get_rejected_path(fp32_path.name).is_file():
        raise DgdeployError(
            f"{fp32_path.name} in {run.directory} was rejected. "
            "`dgdeploy report` shows the reasons."
        )
    raise DgdeployError(
        f"There is no {fp32_path.name} in {run.directory}. Run `dgdeploy export` first."
    )


def _fails_on_onnx_runtime(file: ModelFileStatus) -> bool:
    if _ONNX_RUNTIME_BACKENDS.intersection(file.failed_backends):
        return True
    return bool(file.card.backends) and _ONNX_RUNTIME_BACKENDS.isdisjoint(file.card.backends)


def _is_triton_format(file: ModelFileStatus) -> bool:
    if file.path.suffix == ".onnx":
        return file.card.precision != "int8-trt"
    is_frame = file.card.frame is not None
    if file.path != ModelDirectory(file.path.parent).get_engine_path(is_frame=is_frame):
        return False
    _, metadata = read_engine(file.path)
    return metadata.builder == "tensorrt"


def _write_bundle(
    directory: Path,
    files: list[ModelFileStatus],
    run: Run,
    include_images: bool,
    data: PathLike | None,
) -> list[str]:
    """Write a bundle with the verdicts that decide its files' status, and return their names."""
    paths = [file.path for file in files]
    metadata_paths = [get_engine_metadata_path(path) for path in paths if path.suffix == ".plan"]
    bundle = Bundle.create_in_directory(
        directory, run, paths + metadata_paths, include_images, data
    )
    for file in files:
        for result in file.verdicts:
            bundle.add_verdict(result)
    return [file.name for file in files]


def _write_triton_repository(
    directory: Path, files: list[ModelFileStatus], fp32_path: Path
) -> list[str]:
    """Write a Triton model for each file, and return the models' names."""
    embedding_size = _measure_embedding_size(fp32_path)
    names = []
    for file in files:
        prefix = "classifier_frame" if file.card.frame else "classifier"
        if file.path.suffix == ".onnx":
            name = f"{prefix}_{file.card.precision}"
            max_batch_size = _TRITON_ONNX_MAX_BATCH_SIZE
        else:
            _, metadata = read_engine(file.path)
            name = f"{prefix}_plan"
            max_batch_size = metadata.max_batch
        write_triton_model(
            directory / name,
            file.path,
            file.card,
            max_batch_size=max_batch_size,
            embedding_size=embedding_size,
        )
        names.append(name)
    return names


def _measure_embedding_size(onnx_path: Path) -> int:
    with closing(open_backend(onnx_path, "cpu")) as backend:
        preprocess_config = backend.card.pixels
        batch = np.zeros((1, preprocess_config.height, preprocess_config.width, 3), np.uint8)
        return int(backend.infer(batch).embedding.shape[1])
