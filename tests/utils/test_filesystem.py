import errno
import ntpath
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dgdeploy.errors import DgdeployError
from dgdeploy.utils import filesystem

KILL_SCRIPT = """
import os, pathlib, signal
from dgdeploy.utils.filesystem import staging_directory
with staging_directory(pathlib.Path("out")) as directory:
    (directory / "image.png").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_staging_directory_removes_directory_of_killed_process():
    assert subprocess.run([sys.executable, "-c", KILL_SCRIPT]).returncode == -signal.SIGKILL
    assert list(Path("out").glob(".partial-*/image.png"))
    Path("out/.shrinking-a1b2c3_d").mkdir()
    Path("out/.partial-notes").mkdir()

    with filesystem.staging_directory(Path("out")):
        pass

    assert [path.name for path in Path("out").iterdir()] == [".partial-notes"]


def test_staging_directory_in_use_is_kept():
    with filesystem.staging_directory(Path("out")) as directory:
        filesystem.remove_partials(Path("out"), older_than=0)
        with filesystem.staging_directory(Path("out")):
            assert directory.is_dir()


def test_staging_directory_has_default_permissions():
    Path("plain").mkdir()
    with filesystem.staging_directory(Path()) as directory:
        assert directory.stat().st_mode == Path("plain").stat().st_mode


def test_staging_directory_names_parent_when_disk_is_full():
    with (
        pytest.raises(DgdeployError, match="Cannot write in out: No space"),
        filesystem.staging_directory(Path("out")),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_append_names_file_when_disk_is_full():
    with pytest.raises(OSError, match="/dev/full"):
        filesystem.append_line(Path("/dev/full"), b"line\n")


@pytest.mark.parametrize(
    ("path", "expected"), [(r"C:\data\images", r"..\images"), (r"D:\images", r"D:\images")]
)
def test_make_relative_handles_windows_drives(monkeypatch, path, expected):
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        actual = filesystem.make_relative(path, r"C:\data\recipes")
    assert actual == expected
