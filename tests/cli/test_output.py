"""Standard output handling that all commands share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.images import STORED_V1, write_images

PREDICT_ARGUMENTS = ["predict", STORED_V1 / "run/model.onnx", STORED_V1 / "images"]


def run_command(arguments, stdout, **environment):
    return subprocess.run(
        [sys.executable, "-m", "dgdeploy", *arguments],
        stdout=stdout,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
    )


@pytest.mark.parametrize(
    "arguments", [["--help"], PREDICT_ARGUMENTS, ["check", STORED_V1 / "recipe.toml"]]
)
def test_closed_pipe_exits_with_sigpipe_code(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        result = run_command(arguments, pipe)
    assert result.returncode == 141
    assert b"BrokenPipe" not in result.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_names_standard_output():
    with Path("/dev/full").open("wb") as device:
        result = run_command(PREDICT_ARGUMENTS, device)
    assert result.returncode == 2
    assert b"Cannot write to standard output" in result.stderr


def test_redirected_json_is_utf8_under_legacy_code_page():
    arguments = ["check", STORED_V1 / "recipe.toml", "--json"]
    result = run_command(arguments, subprocess.PIPE, PYTHONIOENCODING="cp1252")
    assert "bleu foncé" in json.loads(result.stdout.decode("utf-8"))["classes"]


def test_control_characters_in_names_are_escaped(dgdeploy):
    write_images("images/a\x1b[2Jb", "images/c\x9b0m\rd")
    outputs = [
        dgdeploy("init", "images"),
        dgdeploy("check", "recipe.toml"),
        dgdeploy("predict", STORED_V1 / "run/model.onnx", "images"),
        dgdeploy("predict", STORED_V1 / "run/model.onnx", "images/a\x1b[2Jb/absent.png"),
    ]
    for _, stdout, stderr in outputs:
        assert r"a\x1b[2Jb" in stdout + stderr
        assert not set("\x1b\x9b\r") & set(stdout + stderr)


@pytest.mark.parametrize("command", [(), ("verify",), ("export",)])
def test_help_prints_no_type_after_flags(dgdeploy, command):
    result = dgdeploy(*command, "--help")
    assert result.code == 0
    assert "Usage" in result.out
    assert "<bool>" not in result.out
