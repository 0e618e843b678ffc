import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from dgdeploy import cli
from dgdeploy.artifacts.run import Run
from dgdeploy.runtime.trt.library import get_library_unavailable_reason
from tests.helpers.paths import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
README_CODE_BLOCKS = re.findall(
    r"```(\w*)\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL
)

# Extra arguments, so that the README's commands take seconds and download nothing.
TINY_MODEL_OVERRIDES = (
    "model.backbone=test_resnet",
    "model.size=32",
    "model.pretrained=false",
    "train.epochs=1",
)
EXTRA_ARGUMENTS = {
    "train": ["--data=photos", *(f"--set={override}" for override in TINY_MODEL_OVERRIDES)],
    "export": ["--no-plan", "--tolerance=99"],
    "bench": ["--seconds=0.01"],
    "shrink": ["--minutes=0.001", "--tolerance=99"],
}


def test_readme_commands_and_python_run_in_order(dgdeploy, shapes, capsys):
    photos = shutil.copytree(shapes, Path("photos"))
    (photos / "chalk").rename(photos / "sketch")
    (photos / "night").rename(photos / "line3")
    shutil.copy(photos / "print/star/0.png", "frame.jpg")
    executed_names = []
    for language, block in README_CODE_BLOCKS:
        if language == "python":
            shutil.copy(Run.open_directory().model("int8"), ".")
            exec(block, {})
            assert capsys.readouterr().out.split()[0] in ("circle", "square", "star", "triangle")
            Path("model.int8.onnx").unlink()
            executed_names.append("python")
            continue
        for line in block.splitlines():
            program, name, *arguments = shlex.split(line, comments=True)
            if program == "make":
                assert f"\n{name}:" in (REPOSITORY_ROOT / "Makefile").read_text()
            elif not ("--rtx" in arguments and get_library_unavailable_reason("tensorrt_rtx")):
                result = dgdeploy(name, *arguments, *EXTRA_ARGUMENTS.get(name, ()))
                assert result.code == 0, result.err
                executed_names.append(name)
    assert {"init", "train", "export", "bench", "python"} <= set(executed_names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_name_existing_commands_options_and_files(page):
    text = page.read_text(encoding="utf-8")
    commands = typer.main.get_command(cli.app).commands
    for name, arguments in re.findall(r"(?:^|`)dgdeploy ([a-z]+)([^`#\n]*)", text, re.MULTILINE):
        if name in commands or "--" in arguments:
            options = {flag for parameter in commands[name].params for flag in parameter.opts}
            assert set(re.findall(r"--[a-z0-9-]+", arguments)) <= options
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
