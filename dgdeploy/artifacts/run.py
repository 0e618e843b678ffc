"""The run directory. No other module knows the names of a run's files."""

import dataclasses
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from dgdeploy.array_types import FloatArray, HashArray, PathLike
from dgdeploy.artifacts.calibration_record import CalibrationRecord
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.reference_file import load_reference, read_reference
from dgdeploy.artifacts.reference_set import ReferenceSet
from dgdeploy.artifacts.run_metadata import (
    RUN_FORMAT_VERSION,
    EpochMetrics,
    RunMetadata,
    TrainingResult,
)
from dgdeploy.config.loader import load_stored_recipe, to_toml
from dgdeploy.config.schema import Recipe
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.data.records import SampleRecord, from_records, to_records
from dgdeploy.data.split import ROLES, Split
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import Calibration, ModelCard
from dgdeploy.runtime.format_version import check_format_version, decode_format_version
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.utils import filesystem

RecordType = TypeVar("RecordType")

RUNS_DIRECTORY = Path("runs")
"""The default of every `runs_directory` parameter."""
LATEST_RUN_FILE = "latest"

_METADATA_FILE = "run.json"
_RECIPE_FILE = "recipe.toml"
_SPLIT_FILE = "split.jsonl"
_METRICS_FILE = "metrics.jsonl"
_CALIBRATIONS_FILE = "calibrations.jsonl"
_LOCK_FILE = ".lock"
# Exists while a run is being created, so that the files of a killed process may be overwritten.
_CREATION_MARKER_FILE = ".starting"
_STALE_TEMP_FILE_SECONDS = 3600


class Run(ModelStore):
    """One training run, and the model files exported from it.

    An instance reads `run.json`, `recipe.toml` and `split.jsonl` once. `reload_metadata` picks up
    a result that another process has stored since.
    """

    _RECOVERY_HINT = "Copy the whole run again, or train again."

    @classmethod
    def create_in_directory(
        cls,
        recipe: Recipe,
        split: Split,
        preprocess_config: PreprocessConfig,
        directory: Path | None,
        imported: str | None = None,
        runs_directory: Path = RUNS_DIRECTORY,
    ) -> "Run":
        """Create an unfinished run.

        Args:
            recipe: The recipe to store.
            split: The split to store.
            preprocess_config: The preprocessing of the model's input.
            directory: A new or empty directory. If None, one is created in `runs_directory`.
            imported: The name of the imported file, if the model was trained elsewhere.
            runs_directory: The parent of the default directory.

        Raises:
            DgdeployError: If `directory` is not empty, or another process is writing it.
        """
        if directory is None:
            title = "imported" if imported else recipe.display_name
            directory = create_run_directory(title, runs_directory)
        run = cls(directory)
        directory.mkdir(parents=True, exist_ok=True)
        check_directory_unused(directory)
        with run.acquire_lock():
            check_directory_unused(
                directory
            )  # another process may have created a run before the lock
            metadata = RunMetadata(
                id=secrets.token_hex(8),
                created=datetime.now(timezone.utc).replace(microsecond=0),
                data=str(split.index.root),
                pixels=preprocess_config,
                imported=imported,
            )
            marker_path = directory / _CREATION_MARKER_FILE
            marker_path.touch()
            filesystem.write_file(directory / _RECIPE_FILE, to_toml(recipe))
            run._write_split(split)
            run._write_metadata(metadata)
            marker_path.unlink()
        return run

    @classmethod
    def open_directory(
        cls, directory: PathLike | None = None, runs_directory: Path = RUNS_DIRECTORY
    ) -> "Run":
        """Return the run in `directory`, or by default the latest run of `runs_directory`.

        Raises:
            DgdeployError: If there is no such run.
        """
        if directory is None:
            latest_path = runs_directory / LATEST_RUN_FILE
            if not latest_path.is_file():
                raise DgdeployError(
                    f"There is no latest run: {latest_path} does not exist. Pass a run directory, "
                    "or create one with `dgdeploy train RECIPE`."
                )
            latest_directory = latest_path.read_text(encoding="utf-8").rstrip("\n")
            directory = filesystem.make_relative(runs_directory / latest_directory)
        run = cls(Path(directory))
        if not run.is_started:
            raise DgdeployError(f"{directory} is not a run directory: it has no {_METADATA_FILE}.")
        return run

    @classmethod
    def find_for_model(
        cls, model_path: Path, card: ModelCard, runs_directory: Path = RUNS_DIRECTORY
    ) -> "Run | None":
        """Return the run whose ID is in `card`, or None if it is not found.

        The search covers the file's parent and grandparent directories, the latest run, and every
        run in `runs_directory`.
        """
        latest_run = None  # the argument with which `open_directory` selects the latest run
        directories = [model_path.parent, model_path.resolve().parent.parent, latest_run]
        directories.extend(runs_directory.glob("*"))
        for directory in directories:
            with suppress(DgdeployError):
                run = cls.open_directory(directory, runs_directory)
                if run.metadata.id == card.provenance.run:
                    return run
        return None

    def move_to(self, directory: Path) -> "Run":
        """Move the run's files to a new or empty `directory`, and return the moved run."""
        check_directory_unused(directory)
        directory.mkdir(parents=True, exist_ok=True)
        for path in list(self.directory.iterdir()):
            if path.name != _METADATA_FILE:
                shutil.move(path, directory / path.name)
        # The metadata file marks a directory as a run, so it is moved last.
        shutil.move(self.directory / _METADATA_FILE, directory / _METADATA_FILE)
        return Run(directory)

    def make_latest(self, runs_directory: Path = RUNS_DIRECTORY) -> None:
        """Record this run as the default for commands, unless `runs_directory` is read-only."""
        directory = self.directory.resolve()
        with suppress(ValueError):  # a relative path stays valid when the project is moved
            directory = directory.relative_to(runs_directory.resolve())
        existing_directory = runs_directory if runs_directory.exists() else runs_directory.parent
        if os.access(existing_directory, os.W_OK):
            filesystem.write_file(runs_directory / LATEST_RUN_FILE, f"{directory}\n".encode())

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Take the run's write lock, reload its metadata and delete stale temporary files.

        The operating system releases the lock when the process exits.

        Raises:
            DgdeployError: If another process holds the lock.
        """
        from filelock import FileLock, Timeout

        try:
            acquired_lock = FileLock(self.directory / _LOCK_FILE, timeout=0).acquire()
        except Timeout as error:
            raise DgdeployError(
                f"Another dgdeploy is writing {self.directory}. Wait until that process exits."
            ) from error
        with acquired_lock:
            self.reload_metadata()
            # Commands that take no lock, such as `build`, may be writing in a finished run.
            is_finished = self.is_started and self.metadata.result is not None
            min_age_seconds = _STALE_TEMP_FILE_SECONDS if is_finished else 0
            filesystem.remove_partials(self.directory, min_age_seconds)
            yield

    @property
    def is_started(self) -> bool:
        """Whether the directory contains a run."""
        return (self.directory / _METADATA_FILE).is_file()

    @cached_property
    def metadata(self) -> RunMetadata:
        """The content of `run.json`, as this instance last read or wrote it."""
        path = self.directory / _METADATA_FILE
        with self._translate_read_errors(path):
            content = path.read_bytes()
            check_format_version(decode_format_version(content), RUN_FORMAT_VERSION, path)
            return msgspec.json.decode(content, type=RunMetadata)

    def reload_metadata(self) -> None:
        """Discard the cached `metadata`, so that the next access reads `run.json` again."""
        vars(self).pop("metadata", None)

    def check_finished(self) -> TrainingResult:
        """Return the result of training, or raise `DgdeployError` if the run is unfinished."""
        if self.metadata.result is not None:
            return self.metadata.result
        if self.metadata.imported:
            command = "`dgdeploy import` command"
        elif self.recipe.adapt:
            command = "`dgdeploy adapt` command with --resume"
        else:
            command = "`dgdeploy train` command with --resume"
            if self.training_state_path.exists():
                command += ", or with --finish to keep its best epoch so far"
        raise DgdeployError(f"The run in {self.directory} is unfinished. Repeat its {command}.")

    @property
    def result(self) -> TrainingResult:
        """The result of training. It raises `DgdeployError` if the run is unfinished."""
        return self.check_finished()

    @property
    def checkpoint_sha256(self) -> str:
        """The SHA-256 of the checkpoint that computed the reference logits."""
        return self.result.checkpoint_sha256

    @property
    def origin(self) -> tuple[str, str]:
        """The backbone name and the method name, as model cards and reports give them."""
        backbone = self.recipe.model.backbone
        if not self.metadata.imported:
            return backbone, self.recipe.display_name
        if self.is_onnx_import:
            return self.metadata.imported, "imported"
        return backbone, "imported"

    @cached_property
    def recipe(self) -> Recipe:
        """The stored recipe, with the defaults that applied when the run was trained."""
        path = self.directory / _RECIPE_FILE
        with self._translate_read_errors(path):
            return load_stored_recipe(path)

    @property
    def is_onnx_import(self) -> bool:
        """Whether the model was imported as an ONNX graph, and so has no PyTorch weights."""
        return (self.metadata.imported or "").lower().endswith(".onnx")

    @property
    def checkpoint(self) -> Path:
        """The path of the selected weights before stripping, or of the imported ONNX graph."""
        if self.is_onnx_import:
            return self.directory / "checkpoint.onnx"
        return self.directory / "checkpoint.safetensors"

    @property
    def reference_path(self) -> Path:
        """The path of the checkpoint's logits for the evaluation images."""
        return self.directory / "reference.npz"

    @property
    def corrupted_reference_path(self) -> Path:
        """The path of the logits for corrupted copies, in a run with no held-out domain."""
        return self.directory / "shifted.npz"

    @property
    def training_state_path(self) -> Path:
        """The path of the state that `--resume` loads."""
        return self.directory / "state.safetensors"

    @property
    def tensorboard_directory(self) -> Path:
        """The directory of the event files, which exists if TensorBoard was installed."""
        return self.directory / "tensorboard"

    @property
    def report_path(self) -> Path:
        """The default output path of `report`."""
        return self.directory / "report.html"

    def verify_checkpoint(self) -> Path:
        """Return `checkpoint`, or raise `DgdeployError` if its SHA-256 is not the stored one."""
        expected_sha256 = self.checkpoint_sha256
        with self._translate_read_errors(self.checkpoint):
            actual_sha256 = filesystem.compute_file_sha256(self.checkpoint)
        if actual_sha256 != expected_sha256:
            raise DgdeployError(
                f"{self.checkpoint} is not the file that this run wrote: its SHA-256 is "
                f"{actual_sha256}, expected {expected_sha256}. Restore it, or train again."
            )
        return self.checkpoint

    def load_split(self, data: PathLike | None = None) -> Split:
        """Return the stored split. `data` is the directory of the images, if they have moved."""
        root = Path(data) if data else self.directory / self.metadata.data
        if root.is_file():  # a manifest that has moved together with its images
            root = root.parent
        split = self._stored_split
        return Split(dataclasses.replace(split.index, root=root), split.role)

    def load_evaluation_index(self, data: PathLike | None = None) -> DatasetIndex:
        """Return the index of the source validation and held-out images."""
        return self.load_split(data).evaluation

    def load_reference_set(self, data: PathLike | None = None) -> ReferenceSet:
        """Return the evaluation images with the checkpoint's logits. See `ModelStore`."""
        self.check_finished()
        split = self.load_split(data)
        index = split.evaluation
        reference_set = ReferenceSet(
            store=self,
            index=index,
            held_out=self.recipe.data.held_out,
            logits=self.load_reference_logits(index.file_hash),
            read_batches=iter_image_batches,
            training_index=split.train,
        )
        corrupted_reference = self.load_corrupted_reference()
        if corrupted_reference is None:
            return reference_set
        file_hashes, logits = corrupted_reference
        return reference_set.with_corrupted_copies(file_hashes, logits)

    def load_reference_logits(self, file_hashes: HashArray) -> FloatArray:
        """Return the unstripped fp32 model's logits for the evaluation images in `file_hashes`."""
        with self._translate_read_errors(self.reference_path):
            return read_reference(self.reference_path, file_hashes)

    def load_corrupted_reference(self) -> tuple[HashArray, FloatArray] | None:
        """Return the file hashes and logits of the corrupted copies, or None if there are none."""
        with self._translate_read_errors(self.corrupted_reference_path):
            if not self.corrupted_reference_path.exists():
                return None
            return load_reference(self.corrupted_reference_path)

    def load_calibrations(self) -> list[CalibrationRecord]:
        """Return the stored calibrations, oldest first. `export` applies the last one."""
        path = self.directory / _CALIBRATIONS_FILE
        return list(self._iter_records(path, CalibrationRecord)) if path.exists() else []

    def load_latest_calibration(self) -> Calibration | None:
        """Return the calibration that a current model file has, or None if there is none."""
        records = self.load_calibrations()
        return records[-1].calibration if records else None

    def find_calibration(self, card: ModelCard) -> CalibrationRecord | None:
        """Return the stored calibration that `card` has, which need not be the latest, or None."""
        for record in reversed(self.load_calibrations()):
            if record.calibration == card.calibration:
                return record
        return None

    def load_calibration_hashes(self, card: ModelCard) -> HashArray:
        """Return the file hashes of the images that the calibration in `card` was fitted on."""
        record = self.find_calibration(card)
        return record.build_index(card.classes).file_hash if record else np.empty(0, np.uint64)

    def add_calibration(self, record: CalibrationRecord) -> None:
        """Store `record` as the latest calibration. The caller holds `lock`."""
        records = [
            stored_record
            for stored_record in self.load_calibrations()
            if stored_record.calibration != record.calibration
        ]
        content = msgspec.json.Encoder().encode_lines([*records, record])
        filesystem.write_file(self.directory / _CALIBRATIONS_FILE, content)

    def load_epochs(self) -> list[EpochMetrics]:
        """Return the metrics of each completed epoch."""
        return list(self._iter_records(self.directory / _METRICS_FILE, EpochMetrics))

    def write_epochs(self, epochs: list[EpochMetrics]) -> None:
        """Replace the stored metrics with `epochs`."""
        content = msgspec.json.Encoder().encode_lines(epochs)
        filesystem.write_file(self.directory / _METRICS_FILE, content)

    def store_result(self, result: TrainingResult, data: Path) -> None:
        """Mark the run as finished with `result`, and record `data` as the image directory."""
        self._write_metadata(msgspec.structs.replace(self.metadata, result=result, data=str(data)))
        self.training_state_path.unlink(missing_ok=True)

    @cached_property
    def _stored_split(self) -> Split:
        """The parsed `split.jsonl`. `load_split` sets the root directory of its index."""
        path = self.directory / _SPLIT_FILE
        roles = []

        def iter_samples() -> Iterator[SampleRecord]:
            # The roles are collected in the same pass, so that no list of records is kept.
            for record in self._iter_records(path, SampleRecord):
                roles.append(ROLES.index(record.role))
                yield record

        with self._translate_read_errors(path):
            index = from_records(self.directory, iter_samples())
        return Split(index, np.array(roles, np.int8))

    def _write_metadata(self, metadata: RunMetadata) -> None:
        content = msgspec.json.format(msgspec.json.encode(metadata)) + b"\n"
        filesystem.write_file(self.directory / _METADATA_FILE, content)
        self.reload_metadata()

    def _write_split(self, split: Split) -> None:
        path = self.directory / _SPLIT_FILE
        with filesystem.atomic_write_path(path) as temp_path, temp_path.open("wb") as file:
            for record, role in zip(to_records(split.index), split.role, strict=True):
                record.role = ROLES[role]
                file.write(msgspec.json.encode(record) + b"\n")

    def _iter_records(self, path: Path, record_type: type[RecordType]) -> Iterator[RecordType]:
        decoder = msgspec.json.Decoder(record_type)
        with self._translate_read_errors(path), path.open("rb") as file:
            for line in file:
                yield decoder.decode(line)


def create_run_directory(title: str, runs_directory: Path = RUNS_DIRECTORY) -> Path:
    """Create and return `DATE-TIME-title` in `runs_directory`, with a suffix if it exists.

    Concurrent processes never get the same directory.
    """
    base_name = f"{datetime.now():%Y%m%d-%H%M%S}-{title}"
    for attempt in count(1):
        name = base_name if attempt == 1 else f"{base_name}-{attempt}"
        directory = runs_directory / name
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def check_directory_unused(directory: Path) -> None:
    """Raise `DgdeployError` if a new run in `directory` could overwrite existing files."""
    if not directory.exists():
        return
    if (directory / _METADATA_FILE).is_file():
        raise DgdeployError(f"{directory} is not empty. Choose another --out, or add --resume.")
    if (directory / _CREATION_MARKER_FILE).exists():
        return
    if not directory.is_dir() or any(directory.glob("[!.]*")):
        raise DgdeployError(f"{directory} is not empty. Choose another --out.")
