import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dgdeploy.artifacts.run import Run
from dgdeploy.evaluation.reports.sweep import SweepResult, SweepRow, write_summary
from dgdeploy.training import runner
from dgdeploy.workflows._sweep import fold_domains
from tests.helpers.indexes import make_index


def test_sweep_resumes_and_tabulates_every_held_out_domain(dgdeploy, recipe, monkeypatch):
    command = ("sweep", recipe, "--methods", "erm,decaug", "--set", "train.epochs=1")
    run_directories = []

    def fit_model(trainer, run, callback, fit_model=runner.fit_model):
        run_directories.append(run.directory)
        if len(run_directories) == 3:
            raise KeyboardInterrupt
        return fit_model(trainer, run, callback)

    monkeypatch.setattr(runner, "fit_model", fit_model)
    code, _, err = dgdeploy(*command)
    assert code == 130
    assert "repeat the same command" in err
    assert "--resume" not in err
    assert "8 of 8 runs to go, about" in err
    code, out, err = dgdeploy(*command)
    assert code == 0
    assert "6 of 8 runs to go" in err
    assert len(run_directories) == 9

    (directory,) = Path("runs").iterdir()
    with (directory / "results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for row, run in zip(rows, map(Run.open_directory, dict.fromkeys(run_directories)), strict=True):
        assert (run.recipe.display_name, run.recipe.data.held_out) == (
            row["method"],
            (row["held_out"],),
        )
        assert float(row["accuracy"]) == pytest.approx(run.result.domains[row["held_out"]].accuracy)
    mean = f"{100 * np.mean([float(row['accuracy']) for row in rows[4:]]):.1f}"
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("decaug")] == [mean]
    assert f"| {mean} |" in (directory / "results.md").read_text()
    assert Image.open(directory / "results.png").width > 500


def test_sweep_rejects_unusable_method_before_training(dgdeploy, recipe):
    code, _, err = dgdeploy(
        "sweep", recipe, "--methods=erm,stylize", "--set=model.backbone=pixel_mlp"
    )
    assert code == 2
    assert "no feature map" in err
    assert not Path("runs").exists()


@pytest.mark.parametrize("seed", range(3))
def test_fold_domains_balances_fold_sizes(seed):
    sizes = np.random.default_rng(seed).integers(1, 40, 200)
    index = make_index(np.zeros(sizes.sum(), int), np.repeat(np.arange(200), sizes))
    folds = fold_domains(index, 5).values()
    assert sorted(int(name) for fold in folds for name in fold) == list(range(200))
    assert np.ptp([sum(sizes[int(name)] for name in fold) for fold in folds]) < 40


def make_row(method, held_out, seed, accuracy, oracle=None):
    return SweepRow(method, held_out, seed, accuracy, accuracy, oracle, 1.0, "CPU")


def test_sweep_result_formats_deviation_and_oracle_row():
    rows = [
        make_row("erm", "a", 0, 0.5),
        make_row("erm", "b", 0, 0.7),
        make_row("erm", "a", 1, 0.6),
    ]
    rows += [make_row("erm", "b", 1, 0.8), make_row("decaug", "a", 0, 0.1, oracle=0.7)]
    assert SweepResult(Path(), ["a", "b"], rows).format_cells() == [
        ["Method", "a", "b", "Mean"],
        ["erm", "55.0 ± 7.1", "75.0 ± 7.1", "65.0 ± 7.1"],
        ["decaug", "10.0", "", ""],
        ["decaug (oracle selection)", "70.0", "", ""],
    ]


def test_write_summary_escapes_domain_names():
    name = "=a|<b>$\\x$"
    write_summary(SweepResult(Path(), [name], [make_row("erm", name, 0, 0.5)]))
    assert ",'=a|<b>" in Path("results.csv").read_text()
    assert r"| =a\|\<b\>\$\\x\$ |" in Path("results.md").read_text()
