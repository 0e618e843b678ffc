"""The renamed keys and former defaults of recipes that earlier releases wrote."""

from typing import Any

from dgdeploy.config.schema import RECIPE_FORMAT_VERSION

RENAMED_KEYS = {
    "augment.borrow": "augment.fourier_mix_probability",
    "train.challenge": "train.rsc_probability",
    "train.average_from": "train.swa_start_fraction",
    "train.head_first": "train.head_only_fraction",
    "train.first_size": "train.initial_size_fraction",
    "parent.answers": "parent.kl_weight",
    "parent.features": "parent.feature_weight",
}
"""The keys of format 1, with their names in format 2."""

VALUES_OF_MISSING_KEYS: dict[str, object] = {
    "augment.fourier_mix_probability": 0,
    "train.early_stopping": False,
    "train.label_smoothing": 0,
    "train.rsc_probability": 0,
}
"""A run stores its complete recipe, so a run that lacks one of these keys predates the feature."""

UNSTATED_LEARNING_RATE = 2e-4
"""The learning rate of a pretrained convolutional network in a run whose recipe states none."""

FORMAT_2_DEFAULTS: dict[str, object] = {
    "model.backbone": "resnet18.tv_in1k",
    "model.size": 224,
    "method.name": "stylize",
    "train.batch_size": 48,
    "train.frozen_stages": 2,
    "train.initial_size_fraction": 0.6,
    "train.rsc_probability": 0.35,
}
"""The defaults that format 3 changed. A recipe that states an earlier format keeps them."""

FORMAT_3_DEFAULTS: dict[str, object] = {"train.pretrained_fraction": 0}
"""The default that format 4 changed."""

FORMER_DEFAULTS: list[tuple[str, object]] = [
    *VALUES_OF_MISSING_KEYS.items(),
    *FORMAT_2_DEFAULTS.items(),
    *FORMAT_3_DEFAULTS.items(),
    ("train.frozen_stages", 1),
    ("train.learning_rate", UNSTATED_LEARNING_RATE),
    ("train.learning_rate", 1e-4),
]
"""A run that started with one of these values resumes with it, if the user leaves the key unset."""


def migrate_recipe(tables: dict[str, Any]) -> None:
    """Convert parsed TOML `tables` in place to the current format, if they state an earlier one."""
    format_version = tables.get("format")
    if format_version not in (1, 2, 3):
        return
    defaults = FORMAT_3_DEFAULTS if format_version == 3 else FORMAT_2_DEFAULTS | FORMAT_3_DEFAULTS
    rename_keys(tables)
    tables["format"] = RECIPE_FORMAT_VERSION
    for key, value in defaults.items():
        table_name, name = key.split(".")
        table = tables.setdefault(table_name, {})
        if isinstance(table, dict):
            table.setdefault(name, value)


def rename_keys(tables: dict[str, Any]) -> None:
    """Give the keys of `tables` their current names in place, if the tables state format 1."""
    if tables.get("format") != 1:
        return
    for old_key, new_key in RENAMED_KEYS.items():
        table_name, old_name = old_key.split(".")
        new_name = new_key.partition(".")[2]
        table = tables.get(table_name)
        # If both names are set, the old one stays and validation reports it.
        if isinstance(table, dict) and old_name in table and new_name not in table:
            table[new_name] = table.pop(old_name)
