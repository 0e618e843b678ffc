"""The `check` workflow."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dgdeploy.config.schema import DataConfig
from dgdeploy.data import validation
from dgdeploy.data.bit_depth import resolve_bit_depth
from dgdeploy.data.builder import read_split
from tests.helpers.images import make_image, save_image, write_images


@pytest.fixture
def check(dgdeploy):
    Path("recipe.toml").write_text("[data]\nroot = 'data'\nheld_out = ['z']\n")

    def run_check(*arguments):
        code, out, _ = dgdeploy("check", "recipe.toml", "--json", *arguments)
        report = json.loads(out)
        assert code == (2 if report["errors"] else 0)
        return report

    return run_check


def find_cases(issues, expected_message):
    (matching_cases,) = (issue["cases"] for issue in issues if expected_message in issue["message"])
    return matching_cases


def write_16_bit_images(directory, bits):
    for number in range(6):
        pixel_values = make_image(f"{directory}{number}")[..., 0].astype(np.uint16) << (bits - 8)
        save_image(f"{directory}/{number}.png", pixel_values)


def test_check_counts_clean_data(check, dgdeploy):
    write_images("data/x/a", "data/x/b", count=10)
    write_images("data/z/b", count=3)
    report = check()
    assert (report["errors"], report["warnings"]) == ([], [])
    assert (report["images"], report["classes"]) == (23, {"a": 10, "b": 13})
    assert report["domains"]["x"]["classes"] == {"a": 10, "b": 10}
    assert report["domains"]["x"]["validation"] >= 2
    assert report["domains"]["z"] == {
        "held_out": True,
        "images": 3,
        "validation": 0,
        "groups": 3,
        "classes": {"b": 3},
        "excluded": 0,
    }
    lines = [line.split() for line in dgdeploy("check", "recipe.toml").out.splitlines()]
    assert ["z", "(held", "out)", "0", "3", "3", "3"] in lines


def test_check_reports_all_errors_and_warnings(check, dgdeploy):
    write_images("data/x/a", "data/x/b", "data/y/B", "data/z/a", "data/z/new")
    save_image("data/x/rare/0.png")
    save_image("data/stray.png")
    for name in ("empty.jpg", "raw.CR2"):
        Path("data/x/a", name).touch()
    Path("data/x/b/cut.png").write_bytes(Path("data/x/b/0.png").read_bytes()[:300])
    shutil.copy("data/x/a/1.png", "data/x/b/twice.png")
    shutil.copy("data/x/a/2.png", "data/z/a/leak.png")
    report = check()
    errors, warnings = report["errors"], report["warnings"]
    assert (len(errors), len(warnings)) == (2, 6)
    assert find_cases(errors, "less deeply nested") == ["stray.png"]
    empty, cut = find_cases(errors, "cannot be read")
    assert "x/a/empty.jpg: it is empty" in empty
    assert "x/b/cut.png" in cut
    assert find_cases(warnings, "formats are not supported") == ["x/a/raw.CR2"]
    assert find_cases(warnings, "different classes") == ["'B' and 'b'"]
    assert find_cases(warnings, "two classes") == ["x/a/1.png (a) and x/b/twice.png (b)"]
    assert find_cases(warnings, "Only held-out") == ["new"]
    assert find_cases(warnings, "too few") == ["rare"]
    assert find_cases(warnings, "are copies") == ["z/a/leak.png and x/a/2.png"]
    code, out, _ = dgdeploy("check", "recipe.toml")
    assert (code, out.count("Error: "), out.count("Warning: ")) == (2, 2, 6)
    assert "3 errors, 6 warnings" in out


def test_check_reports_unknown_domain_with_other_errors(check):
    write_images("data/x/a", "data/x/b", "data/zz/a")
    Path("data/x/a/empty.jpg").touch()
    report = check()
    assert report["images"] == 18
    assert len(report["errors"]) == 2
    assert find_cases(report["errors"], "Did you mean 'zz'") == []


def test_check_reports_single_class(check):
    write_images("data/x/a", "data/z/b")
    assert find_cases(check()["errors"], "one class, 'a'") == []
    assert (
        find_cases(check("--set", "data.held_out=")["warnings"], "Each domain has one class") == []
    )


def test_check_normalizes_held_out_name(check):
    write_images("data/x/a", "data/x/b", "data/Z\u00fcrich/a")
    assert check("--set", "data.held_out=Zu\u0308rich")["domains"]["Zürich"]["held_out"]


def test_check_rejects_empty_directory(check):
    Path("data").mkdir()
    assert find_cases(check()["errors"], "no images") == []


def test_check_warns_about_dominant_group(check):
    clips = [f"data/x/{label}/{label}{clip}" for label in "ab" for clip in range(6)]
    write_images(*clips, "data/z/a", count=2)
    for clip in clips[:5]:
        save_image(f"{clip}/blank.png", np.zeros((8, 8), np.uint8))
    (case,) = find_cases(check()["warnings"], "One group contains")
    assert case.endswith("and 14 more")


def test_check_rejects_too_many_logits(check, monkeypatch):
    write_images("data/x/a", "data/x/b", "data/z/a")
    monkeypatch.setattr(validation, "MAX_LOGIT_COUNT", 15)
    assert find_cases(check()["errors"], "exceeds the limit of 15") == []


def test_check_truncates_large_tables(check, dgdeploy):
    write_images(
        *(f"data/site{number}/class{number % 40}" for number in range(200)),
        "data/z/class0",
        count=1,
    )
    write_images("data/site7/class3")
    out = dgdeploy("check", "recipe.toml").out
    assert len(out.splitlines()) < 55
    assert out.splitlines()[2].split()[:2] == ["site7", "7"]
    assert len(check()["domains"]) == 201


def test_bit_depth_depends_only_on_training_images(check):
    write_16_bit_images("data/x/a", 11)
    write_16_bit_images("data/x/b", 9)
    write_16_bit_images("data/z/a", 10)
    config = DataConfig("data", held_out=("z",))
    assert resolve_bit_depth(read_split(config), config) == 12
    write_16_bit_images("data/z/a", 14)
    assert len(find_cases(check()["errors"], "beyond the model's 12 bits")) == 6
    assert not check("--set", "data.bit_depth=14")["errors"]
    assert find_cases(check("--set", "data.bit_depth=16")["warnings"], "almost black") == [
        "x: 12 bits"
    ]


def test_check_rejects_region_in_pixels(check, dgdeploy):
    code, _, err = dgdeploy("check", "recipe.toml", "--set", "data.region=[10, 10, 600, 400]")
    assert code == 2
    assert "Divide pixel coordinates" in err
