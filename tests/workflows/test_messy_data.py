"""Irregular data gives the same results as its clean equivalent, from `init` to `predict`."""

import json
import random
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image

from dgdeploy import Classifier, workflows
from tests.conftest import working_directory
from tests.helpers.images import make_image, save_image, write_images

TINY_MODEL_OVERRIDES = (
    "model.backbone=test_resnet",
    "model.pretrained=false",
    "method.name=erm",
    "train.epochs=1",
)
SAMPLES = [
    (site, label, f"{label}-{number}", make_image(f"{site}{label}{number}", 32, 48))
    for site in ("Zürich", "north", "south")
    for label in ("007", "NA", "rayé")
    for number in range(6)
]


def save_in_varied_format(stem, pixels, sample_number):
    """Save `pixels` losslessly, in a format and file name selected by `sample_number`."""
    (exif := Image.Exif())[0x0112] = 6
    opaque = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    formats = [
        (".PNG", pixels, {}),
        (" (1).bmp", pixels, {}),
        (".webp", pixels, {"lossless": True}),
        (".png", opaque, {}),
        (".Tif", np.ascontiguousarray(np.rot90(pixels)), {"exif": exif}),
        (".jpg", pixels, {"format": "PNG"}),
    ]
    suffix, stored, options = formats[sample_number % len(formats)]
    return save_image(unicodedata.normalize("NFD", stem + suffix), stored, **options)


def write_clean_directory():
    files = [
        save_image(f"data/{site}/{label}/{name}.png", pixels)
        for site, label, name, pixels in SAMPLES
    ]
    return ["data", "--layout", "domain/class"], files


def write_messy_directory():
    files = [
        save_in_varied_format(
            f"my data/{site}/{label}/é {99 - sample_number}", pixels, sample_number
        )
        for sample_number, (site, label, _, pixels) in enumerate(SAMPLES)
    ]
    write_images("my data/north/.ipynb_checkpoints", "my data/__MACOSX/north", count=1)
    for name in ("north/NA/._1.png", "north/Thumbs.db", ".DS_Store", "notes.txt"):
        Path("my data", name).write_text("not an image")
    return ["my data/", "--layout", "domain/class"], files


def write_clean_manifest():
    files = [save_image(f"{site}/{name}.png", pixels) for site, _, name, pixels in SAMPLES]
    lines = [
        f"{file},{label},{site}" for file, (site, label, _, _) in zip(files, SAMPLES, strict=True)
    ]
    Path("labels.csv").write_text("\n".join(["path,label,domain", *lines]), encoding="utf-8")
    return ["labels.csv"], files


def write_messy_manifest():
    files, lines = [], ["", ";;;"]
    for sample_number, (site, label, name, pixels) in enumerate(SAMPLES):
        files.append(file := save_in_varied_format(f"photos/{site}/{name}", pixels, sample_number))
        listed_path = unicodedata.normalize("NFC", f"{site}\\{file.name}")
        lines.append(f'{site} ;"seen; twice";{listed_path};{label}')
    random.Random(0).shuffle(lines)
    text = "\r\n".join(["Inspection, week 12;;;", "", "SITE;Note;File name;Class", *lines])
    Path("labels.csv").write_bytes(text.encode("utf-8-sig"))
    return ["labels.csv"], files


def test_messy_and_clean_data_give_identical_results(dgdeploy):
    def run_command(*arguments):
        code, out, err = dgdeploy(*arguments)
        assert code == 0, err
        return out

    results = []
    for write_dataset in (
        write_clean_directory,
        write_messy_directory,
        write_clean_manifest,
        write_messy_manifest,
    ):
        Path(write_dataset.__name__).mkdir()
        with working_directory(write_dataset.__name__):
            data, files = write_dataset()
            run_command(
                "init",
                *data,
                "--held-out",
                "south",
                *(f"--set={override}" for override in TINY_MODEL_OVERRIDES),
            )
            report = json.loads(run_command("check", "recipe.toml", "--json"))
            if write_dataset is write_messy_manifest:
                assert report["warnings"].pop()["cases"] == ["Note"]
            trained = json.loads(run_command("train", "recipe.toml", "--json"))["result"]
            workflows.export(plan=False)
            records = map(
                json.loads, run_command("predict", "model.onnx", *files, "--json").splitlines()
            )
            predictions = [(record["label"], record["confidence"]) for record in records]
            results.append((report, trained["checkpoint_sha256"], trained["domains"], predictions))
    report, _, _, predictions = results[0]
    assert report["classes"] == {"007": 18, "NA": 18, "rayé": 18}
    assert len(set(predictions)) > len(SAMPLES) / 2
    for result in results[1:]:
        assert result == results[0]


def test_model_card_stores_region_and_bit_depth():
    for site, label, name, pixels in SAMPLES:
        save_image(f"data/{site}/{label}/{name}.tif", pixels[..., 0].astype(np.uint16) << 4)
    workflows.init(
        "data",
        layout="domain/class",
        overrides=[*TINY_MODEL_OVERRIDES, "data.region=[0, 0, 0.5, 1]"],
    )
    (file,) = workflows.export(workflows.train("recipe.toml"), plan=False).files
    assert file.verdicts[0].verdict == "pass"
    frame = SAMPLES[0][3][..., 0]
    with Classifier(file.path) as model:
        assert model.card.pixels.bit_depth == 12
        embedding = model.embed(frame)
        assert (model.embed(frame.astype(np.uint16) << 4) == embedding).all()
        assert (model.embed(frame * (np.arange(48) < 24)) == embedding).all()
        assert (model.embed(frame * (np.arange(48) > 10)) != embedding).any()


def test_train_validates_data_before_creating_run(dgdeploy):
    write_images("data/a", "data/b")
    workflows.init("data", overrides=TINY_MODEL_OVERRIDES)
    Path("data/a/empty.jpg").touch()
    Path("data/b/page.png").write_text("<html>")
    code, _, err = dgdeploy("train", "recipe.toml")
    assert code == 2
    assert "a/empty.jpg" in err
    assert "b/page.png" in err
    assert not Path("runs").exists()
