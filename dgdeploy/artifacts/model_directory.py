"""The layout that runs and bundles share: model files, rejected files and the verdict log."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, get_args

import msgspec

from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import ModelCard, Precision, get_engine_metadata_path, read_card
from dgdeploy.utils.filesystem import append_line, atomic_write_path

ResultType = TypeVar("ResultType")

REJECTED_DIRECTORY = "rejected"
_VERDICT_LOG_FILE = "verdicts.jsonl"
_VERDICT_START_PATTERN = re.compile(rb'(?=\{"verdict":)')


@dataclass(frozen=True)
class ModelDirectory:
    """Any directory of model files. It need not be a run or a bundle."""

    directory: Path

    def model(self, precision: Precision = "fp32", *, is_frame: bool = False) -> Path:
        """Return the path of the ONNX file with `precision`, whether or not it exists."""
        stem = _get_stem(is_frame)
        if precision == "fp32":
            return self.directory / f"{stem}.onnx"
        return self.directory / f"{stem}.{precision}.onnx"

    def get_engine_path(self, *, is_frame: bool = False) -> Path:
        """Return the default path of a TensorRT engine, whether or not it exists."""
        return self.directory / f"{_get_stem(is_frame)}.plan"

    def remove_frame_files(self, is_stale: Callable[[ModelCard], bool]) -> list[Path]:
        """Delete the frame files whose card `is_stale`, and return their paths.

        An engine with a name that the user chose is kept, and so is a file without a readable card.
        """
        names = [self.model(precision, is_frame=True).name for precision in get_args(Precision)]
        names.append(self.get_engine_path(is_frame=True).name)
        removed_paths = []
        for path in self.list_model_files():
            try:
                if path.name not in names or not is_stale(read_card(path)):
                    continue
            except DgdeployError:
                continue
            path.unlink()
            if path.suffix == ".plan":
                get_engine_metadata_path(path).unlink()
            removed_paths.append(path)
        return removed_paths

    def get_rejected_path(self, name: str) -> Path:
        """Return the path at which the file `name` is kept if it fails the parity check."""
        return self.directory / REJECTED_DIRECTORY / name

    def list_model_files(self) -> list[Path]:
        """Return every ONNX file and TensorRT engine, with fp32 first and rejected files last."""
        onnx_names = [
            self.model(precision, is_frame=is_frame).name
            for is_frame in (False, True)
            for precision in get_args(Precision)
        ]
        paths: list[Path] = []
        for directory in (self.directory, self.directory / REJECTED_DIRECTORY):
            paths.extend(directory / name for name in onnx_names)
            paths.extend(sorted(directory.glob("[!.]*.plan")))
        return [path for path in paths if path.is_file()]

    def store_model_file(self, candidate_path: Path, accepted: bool) -> Path:
        """Move a model file into this directory, or into its `rejected` subdirectory.

        A rejected file never replaces an accepted one. An accepted file deletes the rejected file
        of the same name. An engine's metadata file is moved and deleted together with the engine.

        Args:
            candidate_path: An ONNX file or a TensorRT engine on the same file system.
            accepted: Whether the file can be deployed.

        Returns:
            The new path of the file.

        Raises:
            DgdeployError: If the file cannot be written.
        """
        rejected_path = self.get_rejected_path(candidate_path.name)
        output_path = self.directory / candidate_path.name if accepted else rejected_path
        is_engine = candidate_path.suffix == ".plan"
        if is_engine:
            # Nesting flushes the engine to disk before either file replaces an earlier one.
            with atomic_write_path(get_engine_metadata_path(output_path)) as temp_path:
                get_engine_metadata_path(candidate_path).replace(temp_path)
                _move_atomically(candidate_path, output_path)
        else:
            _move_atomically(candidate_path, output_path)
        if accepted:
            rejected_path.unlink(missing_ok=True)
            if is_engine:
                get_engine_metadata_path(rejected_path).unlink(missing_ok=True)
        return output_path

    def add_verdict(self, verdict: msgspec.Struct) -> None:
        """Append `verdict` to the log, on a new line even if the last line is truncated."""
        line = msgspec.json.encode(verdict) + b"\n"
        log_content = self._read_verdict_log()
        if log_content and not log_content.endswith(b"\n"):
            line = b"\n" + line
        append_line(self._verdict_log_path, line)

    def load_verdicts(self, result_type: type[ResultType]) -> Iterator[ResultType]:
        """Yield the logged verdicts as `result_type`, oldest first. Malformed JSON is skipped.

        Raises:
            DgdeployError: If a record is valid JSON, but not a `result_type`.
        """
        for line_number, line in enumerate(self._read_verdict_log().splitlines(), 1):
            for record in _extract_json_records(line):
                try:
                    yield msgspec.json.decode(record, type=result_type)
                except msgspec.ValidationError as error:
                    raise DgdeployError(
                        f"Line {line_number} of {self._verdict_log_path} is not a verdict that "
                        f"this version can read ({error}). Upgrade dgdeploy, or correct the line."
                    ) from error

    @property
    def _verdict_log_path(self) -> Path:
        return self.directory / _VERDICT_LOG_FILE

    def _read_verdict_log(self) -> bytes:
        if not self._verdict_log_path.exists():
            return b""
        return self._verdict_log_path.read_bytes()


def _get_stem(is_frame: bool) -> str:
    return "model.frame" if is_frame else "model"


def _move_atomically(source_path: Path, output_path: Path) -> None:
    with atomic_write_path(output_path) as temp_path:
        source_path.replace(temp_path)


def _extract_json_records(line: bytes) -> list[bytes]:
    """Return the well-formed JSON records in one line of the verdict log."""
    if _is_json(line):
        return [line]
    # Release 0.4 appended a verdict to a truncated one without a line break.
    return [record for record in _VERDICT_START_PATTERN.split(line) if _is_json(record)]


def _is_json(content: bytes) -> bool:
    try:
        msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True
