"""Listing of CSV manifests and list files."""

import csv
import random
import unicodedata
from pathlib import Path

import pytest

from dgdeploy import DgdeployError
from dgdeploy.config.loader import load_recipe
from dgdeploy.config.schema import DataConfig, Recipe
from dgdeploy.data import builder
from dgdeploy.data.builder import list_samples, override_data_root, read_index
from dgdeploy.data.issues import IssueCollector
from tests.helpers.images import map_labels_by_path, save_image

CLEAN = "path,label,domain\nx/a.png,007,north\nx/b c.png,NA,1.0\ny/é.png,Größe,north\n"
EXPECTED = {"x/a.png": ("007", "north"), "x/b c.png": ("NA", "1.0"), "y/é.png": ("Größe", "north")}
HEADER, *LINES = CLEAN.splitlines()


@pytest.fixture(autouse=True)
def _write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in EXPECTED:
        save_image(path)


def read_manifest_index(text, file_encoding="utf-8", **config):
    Path("labels.csv").write_bytes(text.encode(file_encoding))
    return read_index(DataConfig("labels.csv", **config))


MANIFEST_VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "other headings": CLEAN.replace(HEADER, " File Name ,CLASS,Site"),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Line 3; all images, by label\n\nsep=,\n" + CLEAN,
    "backslashes": CLEAN.replace("/", "\\"),
    "dots": CLEAN.replace("x/", "./y/../x//"),
    "spaces": CLEAN.replace(",", " , ").replace("007", "007\u00a0"),
    "quotes": "\n".join(
        ", ".join(f'"{cell}"' for cell in line.split(",")) for line in (HEADER, *LINES)
    ),
    "margins": "\n".join(f",{line},," for line in (HEADER, *LINES)),
    "notes": "\n".join([f"{HEADER},note", f'{LINES[0]},"a, b\nc"', *LINES[1:]]),
    "accents from a mac": unicodedata.normalize("NFD", CLEAN),
    "case from windows": CLEAN.replace("x/a.png", "X/A.PNG"),
    "no extensions": CLEAN.replace(".png", ""),
    "pasted twice": CLEAN + CLEAN,
    "another order": "\n".join([HEADER, *LINES[::-1]]),
}


@pytest.mark.parametrize("variant", MANIFEST_VARIANTS)
def test_manifest_variants_give_same_index(variant):
    index = read_manifest_index(MANIFEST_VARIANTS[variant])
    assert map_labels_by_path(index) == EXPECTED
    assert index.paths == read_manifest_index(CLEAN).paths


@pytest.mark.parametrize("seed", range(20))
def test_manifest_preserves_label_text(seed):
    generator = random.Random(seed)
    names = ["".join(generator.choices("0a,;\t\"'=#|\\é ", k=6)).strip() + "." for _ in EXPECTED]
    with Path("labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv_writer = csv.writer(file, delimiter=generator.choice(",;\t"))
        csv_writer.writerows([("label", "path"), *zip(names, EXPECTED, strict=True)])
    actual = map_labels_by_path(read_index(DataConfig("labels.csv")))
    assert [actual[path][0] for path in EXPECTED] == names


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_manifest_requires_explicit_encoding(encoding):
    with pytest.raises(DgdeployError, match=r"not utf-8 text.*data\.encoding"):
        read_manifest_index(CLEAN, encoding)
    assert map_labels_by_path(read_manifest_index(CLEAN, encoding, encoding=encoding)) == EXPECTED


def test_manifest_accepts_configured_headings():
    text = CLEAN.replace(HEADER, "Bild,Befund,Linie")
    with pytest.raises(DgdeployError, match=r"Bild, Befund, Linie\. Set data\.path_column and"):
        read_manifest_index(text)
    columns = {"path_column": "bild", "label_column": "Befund"}
    assert (
        map_labels_by_path(read_manifest_index(text, domain_column="Linie", **columns)) == EXPECTED
    )
    with pytest.raises(DgdeployError, match="Did you mean 'Linie'"):
        read_manifest_index(text, domain_column="Line", **columns)


def test_manifest_rejects_ambiguous_domain_column():
    text = "path,label,site,camera\nx/a.png,cat,north,7\n"
    with pytest.raises(DgdeployError, match=r"site, camera\. Name one in data\.domain_column"):
        read_manifest_index(text)
    assert read_manifest_index(text, domain_column="camera").domains == ("7",)
    assert read_manifest_index(text, domain_column="").domains == ("all",)
    assert read_manifest_index(text, context_column="camera").domains == ("north",)


def test_group_column_spans_domains():
    index = read_manifest_index(
        "path,label,domain,clip\nx/a.png,a,p,1\nx/b c.png,a,q,1\ny/é.png,a,q,\n"
    )
    group = dict(zip(index.paths, index.group, strict=True))
    assert group["x/a.png"] == group["x/b c.png"] != group["y/é.png"]


def test_manifest_reports_all_invalid_rows():
    with pytest.raises(DgdeployError) as error:
        read_manifest_index(
            f"Title\n{CLEAN}\nx/gone.png,a,b\nx/a.png,008,north\nx/a.png,,north\nx/a.png,007\n"
        )
    lines = str(error.value).splitlines()
    expected_messages = ("are not under", "contradict", "have no label", "have no domain")
    for number, expected_message, message, case in zip(
        range(7, 11), expected_messages, lines[::2], lines[1::2], strict=True
    ):
        assert expected_message in message
        assert case.startswith(f"  labels.csv line {number}: x/")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        ("path,label\n", "no images"),
        ("path,label\nx/a.png,dent, small\n", "Line 2 .* more cells"),
        ('path,label\nx/a.png,"dent\nx/b c.png,ok\n', "double quote"),
        ("\n".join(LINES), "add a header"),
        ("path,label\n" + "x" * 200_000, "exceeds the limit"),
        ("path,label\n" + "x" * 5_000 + ",a", "are not under"),
    ],
    ids=lambda text: text[:30],
)
def test_manifest_rejects_malformed_text(text, expected_message):
    with pytest.raises(DgdeployError, match=expected_message):
        read_manifest_index(text)


def test_manifest_rejects_workbook():
    Path("labels.xlsx").write_bytes(b"PK")
    with pytest.raises(DgdeployError, match="CSV UTF-8"):
        read_index(DataConfig("labels.xlsx"))


def test_manifest_rejects_ambiguous_path():
    save_image("x/a.jpg")
    with pytest.raises(DgdeployError, match="line 2: x/a"):
        read_manifest_index("path,label\nx/a,cat\n")


@pytest.mark.parametrize("separator", [" ", "\t", "   ", ",", "; "])
def test_list_file_gives_path_and_label(separator):
    text = "# train\n" + "".join(
        f"{path}{separator}{label}\n\n" for path, (label, _) in EXPECTED.items()
    )
    assert map_labels_by_path(read_manifest_index(text)) == {
        path: (label, "all") for path, (label, _) in EXPECTED.items()
    }
    assert read_manifest_index(text, layout="domain").domains == ("x", "y")


def test_list_file_rejects_extra_columns():
    assert read_manifest_index("x/a.png\tred fox\n").classes == ("red fox",)
    with pytest.raises(DgdeployError, match="add a header"):
        read_manifest_index("x/a.png 3 17\n")


def test_data_images_is_relative_to_recipe():
    Path("project").mkdir()
    Path("project/labels.csv").write_text(CLEAN, encoding="utf-8")
    Path("project/r.toml").write_text("[data]\nroot = '.\\labels.csv'\nimages = '..'\n")
    assert map_labels_by_path(read_index(load_recipe("project/r.toml").data)) == EXPECTED


@pytest.mark.parametrize("copy", ["copy/lists", "copy/lists/labels.csv"])
def test_override_data_root_relocates_data_images(copy):
    save_image("copy/photos/0.png")
    Path("copy/lists").mkdir()
    Path("copy/lists/labels.csv").write_text("path,label\n0.png,cat\n")
    recipe = load_recipe(Recipe(DataConfig("gone/lists/labels.csv", images="gone/photos")))
    assert (
        read_index(override_data_root(recipe, copy).data).get_path(0)
        == Path("copy/photos/0.png").resolve()
    )


def test_directory_warns_about_manifest_keys(caplog):
    read_index(DataConfig(".", "class", group_column="clip"))
    assert "not used:\n  data.group_column" in caplog.text


def test_manifest_accepts_absolute_paths(tmp_path):
    assert (
        read_manifest_index(f"path,label\n{tmp_path}/x/a.png,cat\n").get_path(0)
        == tmp_path / "x/a.png"
    )


def test_row_limit_is_checked_before_resolving_paths(monkeypatch):
    monkeypatch.setattr(builder, "MAX_IMAGE_COUNT", 2)
    monkeypatch.delattr(builder, "list_manifests")
    with pytest.raises(DgdeployError, match="exceeds the limit of 2 images"):
        read_manifest_index(CLEAN)


def test_pacs_list_files_match_directories(real_data):
    images, lists = str(real_data / "pacs/images"), str(real_data / "pacs/splits/*_test_kfold.txt")
    _, listed = list_samples(DataConfig(lists, "domain/class", images=images), IssueCollector())
    _, actual = list_samples(DataConfig(images), IssueCollector())
    classes = sorted({sample.label for sample in actual})
    assert len(listed) == 9991
    assert {sample._replace(label=classes[int(sample.label) - 1]) for sample in listed} == set(
        actual
    )


def test_manifest_recognises_id_headings_and_names_unused_columns(caplog):
    index = read_manifest_index(
        "Image ID,Label,Camera ID,Clip ID,Shift\nx/a.png,a,7,1,p\ny/é.png,a,8,1,q\n"
    )
    assert index.domains == ("7", "8")
    assert index.group[0] == index.group[1]
    assert caplog.text.split()[-1] == "Shift"


@pytest.mark.parametrize("separator", [" ", "   ", ",", ";", "\t"])
@pytest.mark.parametrize("header", ["", "Linie Bild Befund\n", "domain path label\n"])
def test_manifest_reads_columns_by_number(separator, header):
    text = header.replace(" ", separator) + "".join(
        separator.join([domain, f'"{path}"', label]) + "\n"
        for path, (label, domain) in EXPECTED.items()
    )
    assert (
        map_labels_by_path(
            read_manifest_index(text, path_column=2, label_column="3", domain_column=1)
        )
        == EXPECTED
    )
    if "path" in header:
        assert map_labels_by_path(read_manifest_index(text)) == EXPECTED
    else:
        with pytest.raises(DgdeployError, match=r"as the separator.*column number"):
            read_manifest_index(text)


def test_manifest_rejects_column_number_out_of_range():
    with pytest.raises(DgdeployError, match="label_column = '4' is not a column"):
        read_manifest_index("\n".join(LINES), path_column=1, label_column=4)
