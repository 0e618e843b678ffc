"""`verify --data` on images that the run has never seen."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

from dgdeploy import workflows
from tests.helpers.domain_damage import blank_chalk_domain
from tests.helpers.images import STORED_V1, write_images


@pytest.fixture
def site(exported):
    """The held-out domain's class directories, copied under another name."""
    return shutil.copytree(exported.load_split().index.root / "chalk", Path("plant"))


@pytest.fixture
def unlabelled_site(site):
    """The same images without labels."""
    directory = Path("frames")
    directory.mkdir()
    for image_index, file in enumerate(sorted(site.glob("*/*"))):
        shutil.copy(file, directory / f"{image_index}.png")
    return directory


def run_verify(dgdeploy, *arguments):
    code, out, _ = dgdeploy("verify", *arguments, "--json")
    return code, json.loads(out)


def test_verify_labelled_site_matches_parity_check(dgdeploy, run, site):
    expected = workflows.verify("model.int8.onnx").domains["chalk"]
    log_content = (run.directory / "verdicts.jsonl").read_bytes()
    code, result = run_verify(dgdeploy, "model.int8.onnx", "--data", site)
    row = result["domains"]["plant"]
    assert (code, result["labelled"], row["images"]) == (0, True, 240)
    assert (row["reference_accuracy"], row["accuracy"]) == (
        expected.reference_accuracy,
        expected.accuracy,
    )
    assert row["flip_rate"] == expected.flip_rate
    assert (run.directory / "verdicts.jsonl").read_bytes() == log_content


def test_verify_unlabelled_site_reports_flip_rate_and_distance(
    dgdeploy, run, site, unlabelled_site
):
    _, labelled = run_verify(dgdeploy, "model.int8.onnx", "--data", site)
    for arguments in ((unlabelled_site,), (site, "--no-labels")):
        code, result = run_verify(dgdeploy, "model.int8.onnx", "--data", *arguments)
        (row,) = result["domains"].values()
        assert (code, result["labelled"], row["accuracy"], row["fall"]) == (0, False, None, None)
        for key in ("flip_rate", "distance", "unfamiliar"):
            assert row[key] == pytest.approx(labelled["domains"]["plant"][key], rel=1e-4)
    out = dgdeploy("verify", "model.int8.onnx", "--data", unlabelled_site).out
    assert "accuracy there is unknown" in out
    assert "Checkpoint" not in out


def test_verify_reports_larger_distance_for_ood_site(run):
    write_images("noise", count=40)
    source_row = workflows.verify(data=run.load_split().index.root / "print").domains["print"]
    ood_row = workflows.verify(data="noise").domains["noise"]
    assert source_row.unfamiliar < 0.2 < 0.5 < ood_row.unfamiliar
    assert source_row.distance < 1.5 < ood_row.distance


@pytest.mark.parametrize("labelled", [True, False])
def test_verify_fails_file_that_is_inaccurate_on_site(
    dgdeploy, run, site, unlabelled_site, labelled
):
    onnx.save(blank_chalk_domain(onnx.load(run.model("int8"))), "damaged.onnx")
    code, result = run_verify(
        dgdeploy, "damaged.onnx", "--data", site if labelled else unlabelled_site
    )
    assert (code, result["verdict"]) == (1, "fail")
    assert result["failures"]


def test_verify_reads_class_subset_several_domains_and_manifest(run, site):
    for name in ("circle", "square"):
        shutil.rmtree(site / name)
    expected = workflows.verify(data=site).domains["plant"]
    assert expected.images == 120
    assert expected.accuracy > 0.5

    Path("plant.csv").write_text(
        "path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in site.glob("*/*"))
    )
    assert workflows.verify(data="plant.csv").domains == {"plant": expected}
    shutil.copytree(site, "cameras/north")
    shutil.copytree(site / "star", "cameras/south/star")
    cameras = workflows.verify(data="cameras").domains
    assert (cameras["north"], cameras["south"].images) == (expected, 60)


def test_verify_site_with_bundle_without_images(run, site):
    bundle = workflows.pack(images=False, out="bundle").directory
    shutil.rmtree(run.directory)
    assert workflows.verify(bundle / "model.int8.onnx", data=site).domains["plant"].images == 240


def test_verify_site_with_version_1_file_omits_distance(dgdeploy):
    write_images("frames")
    code, out, _ = dgdeploy("verify", STORED_V1 / "run/model.onnx", "--data", "frames")
    assert code == 0
    assert "Export the model again" in out


@pytest.mark.parametrize(
    ("extra_directory", "arguments", "expected_message"),
    [
        ("plant/Star", ("--data", "plant"), "does not know these classes in plant: Star"),
        ("plant/hexagon", ("--data", "plant"), "hexagon"),
        ("plant", ("--data", "plant"), "less deeply nested"),
        ("plant/old/star", ("--data", "plant"), "several levels"),
        ("frames", ("--data", "frames", "--min-recall", 50), "needs labels"),
        ("frames", ("--data", "absent"), "--data absent does not exist"),
        ("frames", ("--no-labels",), "--data"),
    ],
)
def test_verify_reports_invalid_site_in_one_error(
    dgdeploy, run, extra_directory, arguments, expected_message
):
    write_images("plant/star", "plant/circle", extra_directory, count=2)
    code, out, err = dgdeploy("verify", *arguments)
    assert (code, out, err.count("Error: ")) == (2, "", 1)
    assert expected_message in err


def test_verify_does_not_compare_the_reference_with_itself(dgdeploy, run, site, unlabelled_site):
    arguments = ("model.onnx", "--backend", "cpu", "--data")
    _, result = run_verify(dgdeploy, *arguments, site)
    assert (result["parity"], result["domains"]["plant"]["flip_rate"]) == (None, None)
    assert (result["verdict"], result["accuracy"]["status"]) == ("pass", "above_chance")
    code, out, _ = dgdeploy("verify", *arguments, unlabelled_site, "--strict")
    assert code == 1
    assert "parity does not apply; accuracy unknown" in out


def test_verify_and_compare_exclude_training_images(run):
    split = run.load_split()
    site = split.index.root / "print"
    expected_count = int((split.validation.domain == split.index.domains.index("print")).sum())
    for result in (
        workflows.verify("model.int8.onnx", data=site),
        workflows.compare("model.int8.onnx", "model.onnx", data=site),
    ):
        assert result.domains["print"].images == expected_count
        assert result.excluded_images == 240 - expected_count


def test_verify_adds_training_images_for_small_source_domains(dgdeploy, run):
    verdict = workflows.verify("model.int8.onnx", tolerance=0.015)
    assert verdict.domains["print"].accuracy_drop_bound > 0.015
    assert verdict.domains["print"].pooled
    assert verdict.training_evidence["print"].images > 100
    run.model().unlink()
    assert workflows.verify("model.int8.onnx", tolerance=0.015).training_evidence == {}
