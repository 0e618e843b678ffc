import hashlib
import io
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow
import pytest
from huggingface_hub import constants
from PIL import Image
from pyarrow import parquet

from dgdeploy.config.loader import load_recipe
from dgdeploy.config.schema import BUILTIN_DATASET_NAMES
from dgdeploy.data.builder import override_data_root, read_index
from dgdeploy.data.datasets.registry import DATASET_REGISTRY, download_dataset
from dgdeploy.errors import DgdeployError
from dgdeploy.utils.filesystem import get_cache_directory


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves `server.archive_path`, and truncates the first `server.truncation_count` bodies."""

    def do_GET(self):
        if not self.server.archive_path.exists():
            self.send_error(404)
            return
        content = self.server.archive_path.read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:100] if self.server.truncation_count > 0 else content)
        self.server.truncation_count -= 1


@pytest.fixture
def mirror(monkeypatch):
    """A local server at the address that `HF_ENDPOINT` would set."""
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.truncation_count = 0
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def encode_image(pixel_value, image_format):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), (pixel_value,) * 3).save(file, image_format)
    return file.getvalue()


@pytest.fixture
def archive(tmp_path, monkeypatch, mirror):
    """A small file with the columns of PACS's Parquet file, served in place of the download."""
    records = [
        {
            "image": {"bytes": encode_image(30 * label, image_format), "path": "same.jpg"},
            "domain": domain,
            "label": label,
        }
        for domain, image_format in (("photo", "JPEG"), ("sketch", "PNG"))
        for label in (0, 0, 6)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(records), path := tmp_path / "pacs.parquet")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setitem(DATASET_REGISTRY, "pacs", replace(DATASET_REGISTRY["pacs"], sha256=digest))
    mirror.archive_path = path
    return path


def test_download_caches_pacs(archive):
    config = load_recipe("recipes/pacs.toml").data
    index = read_index(config)
    assert (index.classes, index.domains, len(index)) == (("dog", "person"), ("photo", "sketch"), 6)
    assert index.paths[-1] == "sketch/person/0005.png"
    archive.unlink()
    assert read_index(config).paths == index.paths


def test_download_retries_truncated_body(archive, mirror):
    mirror.truncation_count = 1
    assert len(list(download_dataset("pacs").glob("*/*/*"))) == 6


def test_override_data_root_accepts_archive(archive):
    recipe = override_data_root(load_recipe("recipes/pacs.toml"), archive)
    assert len(read_index(recipe.data)) == 6


@pytest.mark.parametrize(
    ("content", "message"), [(b"<html>", "checksum"), (None, "Cannot download")]
)
def test_failed_download_leaves_cache_empty(archive, content, message):
    if content:
        archive.write_bytes(content)
    else:
        archive.unlink()
    with pytest.raises(DgdeployError, match=f"{message}.*--data"):
        download_dataset("pacs")
    assert not list(get_cache_directory().iterdir())


@pytest.mark.parametrize(("name", "file"), [("pacs", "a.parquet"), ("colored_mnist", "a.npz")])
@pytest.mark.parametrize("content", [b"<html>Sign in</html>", b"PK\x03\x04cut", b""])
def test_download_rejects_invalid_archive(tmp_path, name, file, content):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(DgdeployError, match=f"{file} is not the archive"):
        download_dataset(name, tmp_path / file)


def test_colored_mnist_has_expected_correlations(tmp_path):
    digits = np.arange(9000) // 3 % 10
    images = np.broadcast_to(1 + digits[:, None, None], (9000, 28, 28)).astype(np.uint8)
    np.savez(
        tmp_path / "a.npz", x_train=images, y_train=digits, x_test=images[:0], y_test=digits[:0]
    )
    color_agrees, shape_agrees = {}, []
    for path, content in DATASET_REGISTRY["colored_mnist"].unpack(tmp_path / "a.npz"):
        domain, label, color, _ = path.split("/")
        red, green, blue = Image.open(io.BytesIO(content)).getpixel((13, 13))
        assert (bool(red), bool(green), blue) == (color == "red", color == "green", 0)
        color_agrees.setdefault(domain, []).append((color == "red") == (label == "low"))
        shape_agrees.append((red + green <= 5) == (label == "low"))
    fractions = {domain: np.mean(agrees) for domain, agrees in color_agrees.items()}
    assert fractions == pytest.approx({"agree80": 0.8, "agree90": 0.9, "agree10": 0.1}, abs=0.02)
    assert np.mean(shape_agrees) == pytest.approx(0.75, abs=0.02)


def test_builtin_dataset_names_match_registry():
    assert sorted(BUILTIN_DATASET_NAMES) == sorted(DATASET_REGISTRY)
