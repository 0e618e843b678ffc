"""A bundle: a relocatable directory with a run's model files and the data that verifies them."""

import io
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from dgdeploy.array_types import FloatArray, ImageArray, PathLike
from dgdeploy.artifacts.card_files import write_card_files
from dgdeploy.artifacts.model_store import ModelStore
from dgdeploy.artifacts.reference_file import load_reference
from dgdeploy.artifacts.reference_set import BatchReader, ReferenceSet
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.seen_hashes import SeenHashes
from dgdeploy.data.image_source import ImageSource
from dgdeploy.data.index import DatasetIndex, compute_hash64, find_hash_indices
from dgdeploy.data.loader import iter_image_batches
from dgdeploy.data.records import SampleRecord, from_records, to_records
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.card import ModelCard, read_card
from dgdeploy.runtime.concurrency import ordered_map
from dgdeploy.runtime.format_version import check_format_version, decode_format_version
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.utils.filesystem import compute_file_sha256
from dgdeploy.utils.progress import track_progress

BUNDLE_FORMAT_VERSION = 1

_MANIFEST_FILE = "bundle.json"
_RECORDS_FILE = "evaluation.jsonl"
_REFERENCE_FILE = "reference.npy"
_CORRUPTED_REFERENCE_FILE = "shifted.npz"
_SEEN_HASHES_FILE = "seen.json"
_IMAGE_DIRECTORY = "images"
_PNG_COMPRESS_LEVEL = 3


class BundleManifest(msgspec.Struct, frozen=True):
    """The content of `bundle.json`."""

    run: str
    """The ID of the run that was packed."""
    checkpoint_sha256: str
    classes: tuple[str, ...]
    held_out: tuple[str, ...]
    files: dict[str, str]
    """The SHA-256 of each packed file, except the images and the verdict log."""
    images: bool
    """Whether the evaluation images were packed."""
    format: int = BUNDLE_FORMAT_VERSION


class Bundle(ModelStore):
    """A bundle directory. It stores no path outside itself, so it can be moved."""

    _RECOVERY_HINT = "Copy the whole bundle again."

    @classmethod
    def create_in_directory(
        cls,
        directory: Path,
        run: Run,
        model_paths: list[Path],
        include_images: bool,
        data: PathLike | None,
    ) -> "Bundle":
        """Write a bundle.

        Args:
            directory: An empty directory.
            run: The run whose reference data is packed.
            model_paths: The model files and engine metadata files to copy. `card.json` is the
                card of `model.frame.onnx`, or without that file, of the first.
            include_images: Whether to pack the preprocessed evaluation images.
            data: The directory of the run's images, if they have moved.
        """
        bundle = cls(directory)
        index = run.load_evaluation_index(data)
        records = list(to_records(index))
        if include_images:
            packed_hashes = bundle._write_images(index, run.metadata.pixels)
            for record, packed_hash in zip(records, packed_hashes, strict=True):
                record.packed_hash = f"{packed_hash:016x}"
        (directory / _RECORDS_FILE).write_bytes(msgspec.json.Encoder().encode_lines(records))
        np.save(directory / _REFERENCE_FILE, run.load_reference_logits(index.file_hash))
        seen_hashes = SeenHashes.from_split(run.load_split())
        (directory / _SEEN_HASHES_FILE).write_bytes(msgspec.json.encode(seen_hashes))
        if run.load_corrupted_reference():
            shutil.copyfile(run.corrupted_reference_path, directory / _CORRUPTED_REFERENCE_FILE)
        for model_path in model_paths:
            shutil.copyfile(model_path, directory / model_path.name)
        frame_path = bundle.model(is_frame=True)
        card_path = frame_path if frame_path.is_file() else model_paths[0]
        write_card_files(directory, read_card(card_path))

        file_paths = sorted(path for path in directory.iterdir() if path.is_file())
        manifest = BundleManifest(
            run=run.metadata.id,
            checkpoint_sha256=run.checkpoint_sha256,
            classes=index.classes,
            held_out=run.recipe.data.held_out,
            files={path.name: compute_file_sha256(path) for path in file_paths},
            images=include_images,
        )
        (directory / _MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        return bundle

    @classmethod
    def find_in_directory(cls, directory: PathLike) -> "Bundle | None":
        """Return the bundle in `directory`, or None if there is none.

        Two of the three required files must exist, because other tools also write a `bundle.json`.
        """
        required_names = (_MANIFEST_FILE, _RECORDS_FILE, _REFERENCE_FILE)
        file_count = sum(Path(directory, name).is_file() for name in required_names)
        return cls(Path(directory)) if file_count >= 2 else None

    @classmethod
    def find_for_model(cls, model_path: Path, card: ModelCard) -> "Bundle | None":
        """Return the bundle of the run in `card` that contains `model_path`, or None."""
        for directory in (model_path.parent, model_path.resolve().parent.parent):
            bundle = cls.find_in_directory(directory)
            if bundle and bundle.manifest.run == card.provenance.run:
                return bundle
        return None

    @cached_property
    def manifest(self) -> BundleManifest:
        """The content of `bundle.json`."""
        path = self.directory / _MANIFEST_FILE
        with self._translate_read_errors(path):
            content = path.read_bytes()
            check_format_version(decode_format_version(content), BUNDLE_FORMAT_VERSION, path)
            return msgspec.json.decode(content, type=BundleManifest)

    @property
    def checkpoint_sha256(self) -> str:
        """The SHA-256 of the checkpoint that computed the reference logits."""
        return self.manifest.checkpoint_sha256

    def load_seen_hashes(self) -> SeenHashes | None:
        """Return the hashes of the images that the model has seen. Older bundles have none."""
        if _SEEN_HASHES_FILE not in self.manifest.files:
            return None
        content = self._verify_file(_SEEN_HASHES_FILE).read_bytes()
        return msgspec.json.decode(content, type=SeenHashes)

    def load_evaluation_index(self, data: PathLike | None = None) -> DatasetIndex:
        """Return the index of the evaluation images, with their original paths under `data`."""
        index = from_records(Path(data or self.directory), self._records)
        # The manifest also lists the classes that have no evaluation image.
        return index.with_classes(self.manifest.classes)

    def load_reference_set(self, data: PathLike | None = None) -> ReferenceSet:
        """Return the reference set, which reads the packed images unless `data` is given."""
        read_batches: BatchReader = iter_image_batches if data else self._iter_packed_batches
        reference_set = ReferenceSet(
            store=self,
            index=self.load_evaluation_index(data),
            held_out=self.manifest.held_out,
            logits=self._load_reference_logits(),
            read_batches=read_batches,
            is_preprocessed=not data,
        )
        if _CORRUPTED_REFERENCE_FILE not in self.manifest.files:
            return reference_set
        file_hashes, logits = load_reference(self._verify_file(_CORRUPTED_REFERENCE_FILE))
        return reference_set.with_corrupted_copies(file_hashes, logits)

    def _load_reference_logits(self) -> FloatArray:
        logits: FloatArray = np.load(self._verify_file(_REFERENCE_FILE), mmap_mode="r")
        return logits

    def _iter_packed_batches(
        self, index: DatasetIndex, preprocess_config: PreprocessConfig, batch_size: int
    ) -> Iterator[ImageArray]:
        """Yield the packed images of `index`, a subset of the evaluation index, in order."""
        if not self.manifest.images:
            raise DgdeployError(
                f"The bundle in {self.directory} was packed without images. Pass the directory of "
                "the original images with --data, or pack it again without --no-images."
            )
        original_hashes = (int(record.file_hash, 16) for record in self._records)
        record_indices = find_hash_indices(index.file_hash, original_hashes)
        packed_hashes = [
            int(self._records[record_index].packed_hash or "0", 16)
            for record_index in record_indices
        ]
        image_source = ImageSource(
            get_path=lambda image_index: self._get_image_path(record_indices[image_index]),
            file_hash=np.array(packed_hashes, np.uint64),
            # The region and the bit depth were applied before packing.
            preprocess_config=PreprocessConfig(preprocess_config.height, preprocess_config.width),
            hint=self._RECOVERY_HINT,
        )
        return image_source.iter_batches(batch_size)

    def _write_images(self, index: DatasetIndex, preprocess_config: PreprocessConfig) -> list[int]:
        """Write each preprocessed image as a PNG file, and return the files' hashes."""
        (self.directory / _IMAGE_DIRECTORY).mkdir()
        images = (batch[0] for batch in iter_image_batches(index, preprocess_config, 1))
        png_files = track_progress(ordered_map(_encode_png, images), "Packing images", len(index))
        packed_hashes = []
        for record_index, content in enumerate(png_files):
            self._get_image_path(record_index).write_bytes(content)
            packed_hashes.append(compute_hash64(content))
        return packed_hashes

    @cached_property
    def _records(self) -> list[SampleRecord]:
        content = self._verify_file(_RECORDS_FILE).read_bytes()
        return msgspec.json.Decoder(SampleRecord).decode_lines(content)

    def _verify_file(self, name: str) -> Path:
        """Return the path of the file `name`, after comparing its SHA-256 with the manifest's."""
        path = self.directory / name
        with self._translate_read_errors(path):
            if compute_file_sha256(path) != self.manifest.files.get(name):
                raise ValueError(f"its SHA-256 differs from the one in {_MANIFEST_FILE}")
        return path

    def _get_image_path(self, record_index: int) -> Path:
        return self.directory / _IMAGE_DIRECTORY / f"{record_index:06}.png"


def _encode_png(image: ImageArray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=_PNG_COMPRESS_LEVEL)
    return buffer.getvalue()
