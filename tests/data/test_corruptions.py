"""Corrupted copies, and their parity check in a run without a held-out domain."""

import hashlib
import json

import numpy as np
import onnx
import pytest

from dgdeploy import workflows
from dgdeploy.data.corruptions import CORRUPTED_DOMAIN, corrupt_image
from tests.conftest import train_and_export

RAMP = (np.arange(24 * 40 * 3).reshape(24, 40, 3) ** 2 // 97 % 256).astype(np.uint8)


def test_corrupt_image_matches_stored_digest():
    copies = np.stack([corrupt_image(RAMP, file_hash) for file_hash in range(64)])
    assert hashlib.sha256(copies.tobytes()).hexdigest()[:16] == "11387bce00213fef"


@pytest.mark.parametrize("pixel_value", [0, 128, 255])
def test_corrupt_image_accepts_blank_frame(pixel_value):
    blank = np.full((8, 8, 3), pixel_value, np.uint8)
    with np.errstate(all="raise"):
        assert {corrupt_image(blank, file_hash).shape for file_hash in range(64)} == {blank.shape}


def test_corrupt_image_varies_by_hash_and_preserves_input():
    original = RAMP.copy()
    copies = [corrupt_image(original, file_hash) for file_hash in (*range(63), 2**64 - 1)]
    assert np.array_equal(original, RAMP)
    assert all(np.abs(copy.astype(int) - RAMP).mean() > 3 for copy in copies)
    assert len({copy.tobytes() for copy in copies}) > 40


@pytest.fixture(scope="module")
def run_without_held_out(tmp_path_factory):
    directory = tmp_path_factory.mktemp("production")
    return train_and_export(directory, ["data.held_out=[]", "train.epochs=15"])


def test_verify_scores_corrupted_copies_without_held_out_domain(dgdeploy, run_without_held_out):
    code, out, _ = dgdeploy("verify", run_without_held_out.model(), "--strict")
    assert code == 0
    assert "no unseen domain was tested" in out
    *sources, (name, copies) = workflows.verify(run_without_held_out.model()).domains.items()
    assert (name, copies.held_out, copies.flip_rate) == (CORRUPTED_DOMAIN, False, 0)
    assert copies.images == sum(domain_result.images for _, domain_result in sources)


def test_bundle_reproduces_corrupted_copies(run_without_held_out):
    bundle = workflows.pack(run_without_held_out, out="bundle").directory
    run_result = workflows.verify(run_without_held_out.directory / "model.onnx")
    bundle_result = workflows.verify(bundle / "model.onnx")
    assert bundle_result.domains[CORRUPTED_DOMAIN] == run_result.domains[CORRUPTED_DOMAIN]


def test_verify_detects_fault_only_visible_on_corrupted_copies(dgdeploy, run_without_held_out):
    """The model zeroes grayscale images, which only two of the corruptions produce."""
    damage = onnx.parser.parse_graph("""
        damage (uint8[N, 32, 32, 3] image) => (uint8[N, 32, 32, 3] damaged) {
            pixel_values = Cast <to = 1> (image)
            last = Constant <value_ints = [3]> ()
            image_axes = Constant <value_ints = [1, 2, 3]> ()
            max_channel = ReduceMax (pixel_values, last)
            chroma = Sub (max_channel, pixel_values)
            max_chroma = ReduceMax (chroma, image_axes)
            keep = Sign (max_chroma)
            kept = Mul (pixel_values, keep)
            damaged = Cast <to = 2> (kept)
        }
    """)
    model = onnx.load(run_without_held_out.model())
    for node in model.graph.node:
        node.input[:] = ["damaged" if name == "image" else name for name in node.input]
    for position, node in enumerate(damage.node):
        model.graph.node.insert(position, node)
    onnx.save(model, "damaged.onnx")
    code, out, _ = dgdeploy(
        "verify", "damaged.onnx", "--run", run_without_held_out.directory, "--json"
    )
    report = json.loads(out)
    assert code == 1
    assert [
        name
        for name, domain_result in report["domains"].items()
        if domain_result["verdict"] != "pass"
    ] == [CORRUPTED_DOMAIN]
    assert all(failure.startswith("On corrupted copies") for failure in report["failures"])


def test_verify_omits_corrupted_copies_with_held_out_domain(run):
    assert CORRUPTED_DOMAIN not in workflows.verify().domains
