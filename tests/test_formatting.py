import sys

import pytest

from dgdeploy import formatting

TRAIN_KEYS = ["train.epochs", "train.learning_rate", "train.oracle", "train.weight_decay"]


@pytest.mark.parametrize(
    ("platform", "argument", "expected"),
    [
        ("win32", r"runs\first\model.onnx", r"runs\first\model.onnx"),
        ("win32", r"my runs\a&b", r'"my runs\a&b"'),
        ("linux", "my runs/$a", "'my runs/$a'"),
    ],
)
def test_quote_argument_follows_platform_shell(monkeypatch, platform, argument, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        actual = formatting.quote_argument(argument)
    assert actual == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train.epoch", "train.epochs"),
        ("train.ORACLE", "train.oracle"),
        ("train.lr", "train.learning_rate"),
        ("train.decay", "train.weight_decay"),
    ],
)
def test_format_suggestion_finds_misspelled_or_abbreviated_name(name, expected):
    assert formatting.format_suggestion(name, TRAIN_KEYS) == f"Did you mean '{expected}'?"


@pytest.mark.parametrize("name", ["train.momentum", "train.x", "gpu", ""])
def test_format_suggestion_lists_choices_if_none_is_close(name):
    expected = f"Choose from: {', '.join(TRAIN_KEYS)}."
    assert formatting.format_suggestion(name, TRAIN_KEYS) == expected
