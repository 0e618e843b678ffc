"""The schema of a run's `calibrations.jsonl`."""

from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.array_types import FloatArray
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.records import SampleRecord, from_records
from dgdeploy.runtime.card import Calibration, ModelCard


class CalibrationRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One result of `calibrate`, with the images that it was fitted on."""

    calibration: Calibration
    temperature: float
    data: str
    """The absolute path of the directory that the paths in `samples` start from."""
    samples: list[SampleRecord]
    logits: bytes
    """The fp32 model's logits, one row of little-endian float32 values for each sample."""

    def apply_to(self, card: ModelCard) -> ModelCard:
        """Return a copy of `card` with this temperature and these thresholds."""
        return msgspec.structs.replace(
            card, temperature=self.temperature, calibration=self.calibration
        )

    def build_index(self, classes: tuple[str, ...]) -> DatasetIndex:
        """Return the index of the images, with labels that index the model's `classes`."""
        return from_records(Path(self.data), self.samples).with_classes(classes)

    def decode_logits(self) -> FloatArray:
        """Return `logits` as an array of shape (image count, class count)."""
        return np.frombuffer(self.logits, "<f4").reshape(len(self.samples), -1)
