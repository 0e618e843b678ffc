"""Installation outside the checkout, from a wheel and from a git URL."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from itertools import product
from pathlib import Path

import msgspec
import pytest
from packaging.requirements import Requirement

from tests.helpers.images import write_images
from tests.helpers.paths import REPOSITORY_ROOT

RECIPE_NAMES = sorted(path.name for path in REPOSITORY_ROOT.glob("recipes/*.toml"))


def run_process(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_pip(*arguments):
    run_process(
        sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index"
    )


def install_package(method):
    """Install into a new environment that reuses this one's dependencies. Return site-packages."""
    source = Path("source").resolve()
    for name in ("dgdeploy", "recipes"):
        # Another test process may be writing bytecode.
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY_ROOT / name, source / name, ignore=ignore)
    for file in filter(Path.is_file, REPOSITORY_ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, source)
    if method == "wheel":
        run_pip("wheel", source, "--wheel-dir", "dist")
        (package,) = Path("dist").glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "Test")):
            run_process(*git, *command)
        package = f"git+{source.as_uri()}"
    venv.create("env", symlinks=True)
    (site_packages,) = Path("env").glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run_pip("--python", "env/bin/python", "install", "--ignore-installed", package)
    shutil.rmtree(source)
    return site_packages.resolve()


@pytest.mark.parametrize("method", ["wheel", "git"])
def test_install_includes_all_modules_and_recipes(method, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    site_packages = install_package(method)
    imported = run_process("env/bin/python", "-c", "import dgdeploy; print(dgdeploy.__file__)")
    assert Path(imported.strip()).is_relative_to(site_packages)
    modules = [
        {path.relative_to(root) for path in root.glob("dgdeploy/**/*.py")}
        for root in (site_packages, REPOSITORY_ROOT)
    ]
    assert modules[0] == modules[1]
    assert sorted(path.name for path in site_packages.glob("dgdeploy/recipes/*")) == RECIPE_NAMES

    directories = []
    for domain, label, color in product(("agree10", "agree90"), "ab", ("red", "green")):
        directories.append(f"data/{domain}/{label}/{color}")
    write_images(*directories)
    arguments = ("recipes/colored_mnist.toml", "--data", "data", "--json")
    assert json.loads(run_process("env/bin/dgdeploy", "check", *arguments))["images"] == 48
    if method == "wheel":
        overrides = ("--set", "train.epochs=1")
        result = json.loads(run_process("env/bin/dgdeploy", "train", *arguments, *overrides))[
            "result"
        ]
        assert result["domains"]["agree10"]["images"] == 24


@pytest.mark.parametrize(
    ("extra", "python_version", "machine", "allows_numpy_2"),
    [
        ("jetson", "3.10", "aarch64", False),
        ("cpu", "3.10", "aarch64", False),
        ("cpu", "3.11", "aarch64", False),
        ("cpu", "3.13", "aarch64", True),
        ("cpu", "3.10", "x86_64", True),
    ],
)
def test_extras_require_numpy_1_on_jetson_platforms(extra, python_version, machine, allows_numpy_2):
    project = msgspec.toml.decode((REPOSITORY_ROOT / "pyproject.toml").read_bytes())["project"]
    environment = {"python_version": python_version, "platform_machine": machine}
    specifiers = [
        requirement.specifier
        for requirement in map(Requirement, project["optional-dependencies"][extra])
        if requirement.name == "numpy" and requirement.marker.evaluate(environment)
    ]
    assert all(specifier.contains("2.2") for specifier in specifiers) == allows_numpy_2
