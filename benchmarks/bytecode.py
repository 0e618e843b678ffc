"""Bytecode for a checkout, so that startup times are those of an installed package."""

import compileall
from pathlib import Path

import dgdeploy


def compile_package() -> None:
    """Compile dgdeploy as pip does. Under PYTHONDONTWRITEBYTECODE, each process would repeat it."""
    compileall.compile_dir(Path(dgdeploy.__file__).parent, quiet=2)
