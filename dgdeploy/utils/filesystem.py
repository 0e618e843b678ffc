"""Atomic writes, staging directories, file hashes and the cache directory."""

import errno
import hashlib
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dgdeploy.errors import DgdeployError

logger = logging.getLogger(__name__)

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HASH_BLOCK_SIZE = 2**16
_STAGING_NAME = re.compile(r"\.(partial|shrinking)-\w{8}")  # 0.4 used both prefixes


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block does not raise.

    Raises:
        DgdeployError: The block or the rename raised `OSError`.
    """
    temp_path = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temp_path
        with temp_path.open("rb+") as file:
            os.fsync(file.fileno())
        temp_path.replace(path)
        _sync_directory(path.parent)
    except OSError as error:
        raise DgdeployError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if temp_path.exists():
            temp_path.unlink()


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write_path(path) as temp_path:
        temp_path.write_bytes(content)


def append_line(path: Path, line: bytes) -> None:
    """Append `line` to the file at `path`. If the disk is full, no partial line remains."""
    with path.open("ab", buffering=0) as log:
        try:
            written_byte_count = log.write(line)
        except OSError as error:
            error.filename = str(path)
            raise
        if written_byte_count < len(line):
            log.truncate(log.tell() - written_byte_count)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


@contextmanager
def staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and delete it when the block ends.

    A lock file marks it as in use, so a later call deletes only those that killed processes left.
    Unlike a `TemporaryDirectory` it inherits its permissions, which on Windows a file keeps when
    it is moved out.

    Raises:
        DgdeployError: If the disk is full.
    """
    from filelock import FileLock

    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_staging_directories(parent)
    directory = parent / f".partial-{secrets.token_hex(4)}"
    try:
        with FileLock(directory.with_suffix(".lock")):
            try:
                directory.mkdir()
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise DgdeployError(f"Cannot write in {parent}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            directory.with_suffix(".lock").unlink()


def remove_partials(directory: Path, older_than: float) -> None:
    """Delete what killed processes left in `directory`.

    A temporary file has no lock, so it is deleted only if unmodified for `older_than` seconds.
    """
    _remove_abandoned_staging_directories(directory)
    for path in directory.glob(".????????.partial*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime >= older_than:
                path.unlink()


def _remove_abandoned_staging_directories(parent: Path) -> None:
    from filelock import FileLock

    names = {path.stem for path in parent.glob(".*-*")}
    for name in filter(_STAGING_NAME.fullmatch, names):
        lock_path = parent / f"{name}.lock"
        with suppress(OSError):  # includes filelock.Timeout: the directory is in use
            with FileLock(lock_path, timeout=0):
                shutil.rmtree(parent / name, ignore_errors=True)
            lock_path.unlink()


def make_relative(path: str | os.PathLike[str], start: str | os.PathLike[str] = ".") -> str:
    """Return `path` relative to `start`, or absolute if they are on different Windows drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)  # noqa: PTH100 (resolve() would follow links)


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_HASH_BLOCK_SIZE):
            digest.update(block)
    return digest.hexdigest()


def _sync_directory(directory: Path) -> None:
    """Make a rename survive a power failure. Windows and some network drives reject this."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def get_cache_directory() -> Path:
    """Return the directory for downloaded datasets and TensorRT timing caches."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dgdeploy"
    return Path(os.environ.get("DGDEPLOY_CACHE") or default).resolve()
