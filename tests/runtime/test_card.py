from pathlib import Path

import pytest
from msgspec.structs import replace

from dgdeploy import DgdeployError
from dgdeploy.export.onnx_utils import save_model
from dgdeploy.runtime.card import CARD_FORMAT_VERSION, read_card
from tests.helpers.graphs import make_tiny_graph, write_model
from tests.helpers.images import STORED_V1


def test_new_card_has_format_2():
    assert read_card(write_model(Path("model.onnx"))).format == 2


def test_read_card_opens_format_1():
    card = read_card(STORED_V1 / "run/model.onnx")
    assert (card.format, card.classes) == (1, ("007", "=green", "bleu foncé"))


def test_read_card_rejects_newer_format_before_validating_fields():
    path = write_model(Path("model.onnx"))
    card = replace(read_card(path), format=CARD_FORMAT_VERSION + 1, precision="int4")
    save_model(make_tiny_graph(), card, path)
    with pytest.raises(DgdeployError, match=r"model\.onnx has format \d.*Upgrade dgdeploy"):
        read_card(path)
