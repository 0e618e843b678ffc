"""A model file's status, and the commands that read it."""

import dataclasses
import json
import random
import shutil
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from dgdeploy import Classifier, DgdeployError, workflows
from dgdeploy.artifacts.bundle import Bundle
from dgdeploy.artifacts.run import Run
from dgdeploy.data.split import Split
from dgdeploy.evaluation import history
from dgdeploy.evaluation.history import compute_status, list_file_statuses, load_status
from dgdeploy.evaluation.results import ParityResult
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.backends.openvino import OpenVinoBackend
from dgdeploy.runtime.card import read_card, read_engine
from dgdeploy.utils.filesystem import compute_file_sha256
from tests.helpers.fake_gpu import fake_gpu
from tests.helpers.paths import STORED_DIRECTORY

STORED_RUNS = STORED_DIRECTORY / "v1-runs"
REASON = "In domain night, accuracy dropped."

needs_openvino = pytest.mark.skipif(
    bool(OpenVinoBackend.get_unavailable_reason()), reason="needs OpenVINO"
)


@pytest.fixture(autouse=True)
def _copy_stored_runs(tmp_path):
    shutil.copytree(STORED_RUNS, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def run():
    """A run with fp32, int8 and int8-trt files, accepted on `cpu` and `openvino`."""
    return Run.open_directory("finished")


def create_verdict(path, status, backend="cpu", **fields):
    template = next(Run(STORED_RUNS / "finished").load_verdicts(ParityResult))
    failures = [REASON] if status == "fail" else []
    fields |= {"model": path.name, "sha256": compute_file_sha256(path), "backend": backend}
    return replace(template, verdict=status, failures=failures, **fields)


def rewrite_card(path, **fields):
    save_model(onnx.load(path), replace(read_card(path), **fields), path)


def fail_on_backends(monkeypatch, *backends):
    """Make `export` get a failing verdict on `backends`."""
    check_parity = history.check_parity

    def check_with_failure(*arguments, **options):
        verdict = check_parity(*arguments, **options)
        if verdict.backend in backends:
            return replace(verdict, verdict="fail", failures=[REASON])
        return verdict

    monkeypatch.setattr(history, "check_parity", check_with_failure)


def read_report_header(run):
    page = workflows.report(run, seconds=0.001).read_text(encoding="utf-8")
    return page.partition("<header")[2].partition("</header>")[0]


def test_status_follows_latest_verdict_per_listed_backend_and_device(run):
    path = run.model()
    rewrite_card(path, backends=("cpu", "cuda"))
    template = create_verdict(path, "pass")
    generator = random.Random(0)
    log = [template]
    latest = {("cpu", template.device): "pass"}
    for _ in range(60):
        backend = generator.choice(["cpu", "cuda", "openvino"])
        device = generator.choice([template.device, "board"])
        status = generator.choices(["pass", "unproven", "fail"], [6, 2, 1])[0]
        log.append(replace(template, verdict=status, backend=backend, device=device))
        log.append(replace(template, verdict="fail", sha256="0" * 64))
        latest[backend, device] = status
        statuses = {status for (name, _), status in latest.items() if name != "openvino"}
        expected = next(name for name in ("fail", "unproven", "pass") if name in statuses)

        file = compute_status(path, log, path.name)

        assert (file.status, file.can_ship) == (expected, expected != "fail")


def test_status_of_fp16_file_includes_unlisted_cuda_backend(run):
    path = run.model()
    rewrite_card(path, precision="fp16", backends=("cpu",))
    log = [create_verdict(path, "pass"), create_verdict(path, "fail", "cuda")]
    assert compute_status(path, log, path.name).status == "fail"


def test_status_of_rejected_file_from_0_4_has_its_reasons(run):
    path = run.model("int8")
    run.add_verdict(create_verdict(path, "fail"))
    rewrite_card(path, backends=())
    file = load_status(run.store_model_file(path, accepted=False))
    assert file.status == "fail"
    assert REASON in file.blockers[0]


def test_verdict_log_skips_only_truncated_records(run):
    verdict = create_verdict(run.model(), "fail", device="Gerät")
    record = msgspec.json.encode(verdict)
    log_path = run.directory / "verdicts.jsonl"
    inside_character = record.index("ä".encode()) + 1
    for length in [*range(1, len(record), 37), inside_character]:
        log_path.write_bytes(record[:length] + record + b"\n" + record[:length])
        run.add_verdict(verdict)
        assert list(run.load_verdicts(ParityResult)) == [verdict, verdict]
        assert log_path.read_bytes().splitlines()[-1] == record


def test_verdict_log_rejects_record_with_missing_field(run):
    log_path = run.directory / "verdicts.jsonl"
    log_path.write_text(log_path.read_text().replace('"sha256"', '"digest"'))
    with pytest.raises(DgdeployError, match=r"Line 1 of .*verdicts\.jsonl.*sha256"):
        list(run.load_verdicts(ParityResult))


def test_verdict_log_reads_first_release_record_without_changes(run):
    log_path = run.directory / "verdicts.jsonl"
    record = json.loads(log_path.read_text().splitlines()[0])
    del record["changes"]
    log_path.write_text(json.dumps(record))
    assert [verdict.sha256 for verdict in run.load_verdicts(ParityResult)] == [record["sha256"]]


@pytest.mark.parametrize("options", [(), ("--triton",)])
def test_pack_excludes_and_names_failed_file_until_accepted_again(dgdeploy, run, options):
    path = run.model("int8")
    run.add_verdict(create_verdict(path, "fail", "openvino"))
    code, out, _ = dgdeploy("pack", run.directory, "--out", "first", *options)
    assert code == 0
    assert "Excluded model.int8.onnx. It failed on openvino" in out
    assert ("--exit-on-error=false" in out) == bool(options)
    packed_digests = set(map(compute_file_sha256, Path("first").rglob("*.onnx")))
    assert packed_digests & {compute_file_sha256(run.model()), compute_file_sha256(path)} == {
        compute_file_sha256(run.model())
    }

    run.add_verdict(create_verdict(path, "unproven", "openvino", tolerance=0.5))
    assert dgdeploy("pack", run.directory, "--out", "second", *options).code == 0
    assert compute_file_sha256(path) in map(compute_file_sha256, Path("second").rglob("*.onnx"))


def test_pack_excludes_edited_file_and_raises_if_none_remains(run):
    rewrite_card(run.model("int8"), temperature=2.0)
    assert "has changed" in workflows.pack(run).excluded["model.int8.onnx"]
    for precision in ("fp32", "int8-trt"):
        run.add_verdict(create_verdict(run.model(precision), "fail"))
    with pytest.raises(DgdeployError, match=r"No model file .* can ship\. model\.onnx: It failed"):
        workflows.pack(run, out="empty")
    assert not Path("empty").exists()


def test_pack_triton_excludes_file_that_ships_only_for_openvino(run):
    path = run.model("int8")
    rewrite_card(path, backends=("openvino",))
    run.add_verdict(create_verdict(path, "pass", "openvino"))
    run.add_verdict(create_verdict(path, "fail", "cpu"))
    assert workflows.pack(run).failed_backends == {"model.int8.onnx": ["cpu"]}
    assert workflows.pack(run, triton=True).models == ["classifier_fp32"]


def test_bundle_keeps_status_and_verdicts(run):
    bundle = Bundle(workflows.pack(run).directory)
    expected = [(file.name, file.status, file.verdicts) for file in list_file_statuses(run)]
    assert [
        (file.name, file.status, file.verdicts) for file in list_file_statuses(bundle)
    ] == expected


def test_bench_shows_verdict_and_does_not_recommend_failed_file(dgdeploy, run):
    arguments = ("bench", run.directory, "--seconds", 0.001, "--backend", "cpu")
    run.add_verdict(create_verdict(run.model("int8"), "unproven"))
    run.add_verdict(create_verdict(run.model(), "fail", "openvino"))
    out = dgdeploy(*arguments).out
    assert "pass (failed on openvino)" in out
    assert "Recommended: model.int8.onnx on cpu (verdict: unproven)" in out


def test_report_shows_reasons_after_rejected_export(monkeypatch):
    fail_on_backends(monkeypatch, "cpu", "openvino", "cuda")
    (file,) = workflows.export("imported", plan=False).files
    assert {verdict.sha256 for verdict in file.verdicts} == {compute_file_sha256(file.path)}
    header = read_report_header("imported")
    assert header.startswith(' class="fail"')
    assert REASON in header
    with pytest.raises(DgdeployError, match="was rejected"):
        workflows.pack("imported")


def test_report_separates_min_recall_from_parity(run):
    run.add_verdict(create_verdict(run.model(), "fail", parity="pass"))
    header = read_report_header(run)
    assert header.startswith(' class="fail"')
    assert "Minimum recall: fail." in header
    assert "Parity: fail" not in header


@pytest.mark.parametrize(("is_accurate", "expected_class"), [(True, "pass"), (False, "unproven")])
def test_report_is_green_only_above_chance(run, monkeypatch, is_accurate, expected_class):
    for precision in ("int8", "int8-trt"):
        run.model(precision).unlink()
    index = run.load_split().index
    index = dataclasses.replace(index, group=np.arange(len(index), dtype=index.group.dtype))
    labels = dict(zip(index.file_hash.tolist(), index.label.tolist(), strict=True))

    def get_logits(_, file_hashes):
        return np.eye(2)[
            [labels[file_hash] if is_accurate else 0 for file_hash in file_hashes.tolist()]
        ]

    monkeypatch.setattr(Run, "load_reference_logits", get_logits)
    monkeypatch.setattr(Split, "evaluation", index)
    # The 10 held-out images can show an accuracy of 69% at most.
    monkeypatch.setattr("dgdeploy.evaluation.classification_metrics.MIN_GOOD_ACCURACY", 0.6)
    header = read_report_header(run)
    assert header.startswith(f' class="{expected_class}">\n<h1>Accuracy: ')
    assert "Parity: pass.</h1>" in header
    assert ("not shown to be above chance" in header) != is_accurate


@needs_openvino
def test_export_ships_file_for_accepting_backends(dgdeploy, monkeypatch):
    fail_on_backends(monkeypatch, "openvino")
    code, out, _ = dgdeploy("export", "imported", "--no-plan")
    assert (code, "not for openvino. The verdict there is fail" in out) == (0, True)
    (file,) = list_file_statuses(Run.open_directory("imported"))
    assert (file.status, file.failed_backends) == ("pass", ["openvino"])
    assert "openvino" not in file.card.backends


@needs_openvino
@pytest.mark.parametrize(
    ("method", "error"),
    [("__init__", DgdeployError("No kernel.")), ("infer", RuntimeError("No kernel."))],
)
def test_export_ships_file_that_one_backend_cannot_run(dgdeploy, monkeypatch, method, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(OpenVinoBackend, method, raise_error)
    code, out, _ = dgdeploy("export", "imported", "--no-plan")
    assert (code, "not for openvino. No kernel." in out) == (0, True)
    with Classifier("imported/model.onnx") as classifier:
        assert classifier.backend != "openvino"


def test_export_raises_error_that_occurs_on_every_backend(monkeypatch):
    def raise_error(*_, **__):
        raise DgdeployError("0.png has changed.")

    monkeypatch.setattr(history, "check_parity", raise_error)
    with pytest.raises(DgdeployError, match=r"^0\.png has changed\.$"):
        workflows.export("imported", plan=False)
    assert not Run.open_directory("imported").list_model_files()


@pytest.mark.parametrize("verified_later", [False, True])
def test_build_keeps_verified_engine_unless_forced(run, verified_later):
    engine_path = run.directory / "model.plan"
    with fake_gpu():
        if verified_later:
            Path("images").rename("moved")
        workflows.build(run.model())
        if verified_later:
            Path("moved").rename("images")
            workflows.verify(engine_path)
        expected_card = read_engine(engine_path)[1]

        with pytest.raises(
            DgdeployError, match=r"verified fp32 engine.*would be int8-trt.*--force"
        ):
            workflows.build(run.model("int8-trt"))
        Path("images").rename("moved")
        with pytest.raises(DgdeployError, match="cannot be verified here"):
            workflows.build(run.model(), max_batch=2)
        assert read_engine(engine_path)[1] == expected_card

        workflows.build(run.model(), max_batch=2, force=True)
    assert read_engine(engine_path)[1].max_batch == 2


def test_export_keeps_verified_engine_of_another_precision(dgdeploy):
    with fake_gpu():
        workflows.export("imported", fp16=True)
        code, out, _ = dgdeploy("export", "imported")
    assert (code, "is a verified fp16 engine and was kept" in out) == (0, True)
    assert read_engine(Path("imported/model.plan"))[1].card.precision == "fp16"


def test_build_supersedes_rejected_engine(run):
    with fake_gpu() as gpu:
        gpu.transform_logits = lambda logits: -logits
        assert not workflows.build(run.model()).accepted
        gpu.transform_logits = lambda logits: logits
        assert workflows.build(run.model()).accepted
    assert all(file.can_ship for file in list_file_statuses(run))


def test_unverified_engine_inherits_failure_of_its_onnx_file(run):
    Path("images").rename("moved")
    with fake_gpu():
        engine_path = workflows.build(run.model()).path
        assert load_status(engine_path).status == "unverified"
        run.add_verdict(create_verdict(run.model(), "fail"))
        assert load_status(engine_path).status == "fail"
        with pytest.raises(DgdeployError, match="cannot ship"):
            workflows.build(run.model())
