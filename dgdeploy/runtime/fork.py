"""Keeps the runtime usable in a forked child, which inherits thread pools without their threads."""

import os
import shutil
import sys
import tempfile
import threading
import weakref
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from typing import Any

import kornia_rs

from dgdeploy.errors import ModelError

_IMPORTING_PROCESS_ID = os.getpid()
_KORNIA_EXTENSION = "kornia_rs.kornia_rs"


class ForkHandler:
    """Callbacks around `os.fork`, for an object that was passed to `register_fork_handler`."""

    def prepare_fork(self) -> None:
        """Called in the parent before the fork."""

    def resume_in_parent(self) -> None:
        """Called in the parent after the fork."""

    def resume_in_child(self) -> None:
        """Called in the child, which has only the forking thread."""


_lock = threading.Lock()  # guards the variables below, and is held during a fork
_handlers: weakref.WeakSet[ForkHandler] = weakref.WeakSet()
_prepared_handlers: list[ForkHandler] = []
_imgproc_by_process_id: dict[int, Any] = {}


def register_fork_handler(handler: ForkHandler) -> None:
    """Call `handler` at each fork until it is garbage collected."""
    with _lock:
        _handlers.add(handler)


def is_forked_child() -> bool:
    """Return whether this process inherited the runtime from its parent."""
    return os.getpid() != _IMPORTING_PROCESS_ID


def leak_object(instance: object) -> None:
    """Prevent the destructor of `instance` from running, also at interpreter exit."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))


def get_imgproc() -> Any:
    """Return kornia-rs's `imgproc` module, with a thread pool that works in this process."""
    process_id = os.getpid()
    if process_id not in _imgproc_by_process_id:
        with _lock:
            if process_id not in _imgproc_by_process_id:
                module = _load_kornia_copy() if _imgproc_by_process_id else kornia_rs
                _imgproc_by_process_id[process_id] = module.imgproc
    return _imgproc_by_process_id[process_id]


def _load_kornia_copy() -> Any:
    """Load a second instance of the extension, which starts its own thread pool.

    Rayon's global pool cannot be restarted, and another resizer would give other pixels. The
    dynamic loader creates a new instance only for a different file.
    """
    library_path = str(sys.modules[_KORNIA_EXTENSION].__file__)
    try:
        with tempfile.TemporaryDirectory() as directory:
            return _load_extension(str(shutil.copy(library_path, directory)))
    except (OSError, ImportError) as error:
        raise ModelError(
            f"Cannot reload kornia-rs after a fork ({error}). Set TMPDIR to a writable directory "
            "without noexec, fork before the first image, or use the 'spawn' start method."
        ) from error


def _load_extension(path: str) -> Any:
    loader = ExtensionFileLoader(f"_fork_{os.getpid()}.kornia_rs", path)
    spec = spec_from_loader(loader.name, loader)
    assert spec
    module = module_from_spec(spec)
    loader.exec_module(module)
    return module


def _prepare_fork() -> None:
    _lock.acquire()
    for handler in list(_handlers):
        handler.prepare_fork()
        _prepared_handlers.append(handler)


def _resume_in_parent() -> None:
    while _prepared_handlers:
        _prepared_handlers.pop().resume_in_parent()
    _lock.release()


def _resume_in_child() -> None:
    while _prepared_handlers:
        _prepared_handlers.pop().resume_in_child()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
    )
