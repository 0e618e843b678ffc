"""The contact sheet of `select`: one HTML page with no external file and no script."""

import base64
import io
import logging
import math
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from dgdeploy.data.index import group_indices_by
from dgdeploy.data.split import TRAIN, Split
from dgdeploy.errors import ImageError
from dgdeploy.formatting import escape_filename, format_truncated_list
from dgdeploy.runtime.image_decode import decode_image
from dgdeploy.runtime.pixels import PreprocessConfig

logger = logging.getLogger(__name__)

_FRAME_SIDE = 640
_EXAMPLE_SIDE = 320
_JPEG_QUALITY = 85


class SheetImage(NamedTuple):
    """One image to label."""

    number: int
    listed_path: str
    """The path in the label file."""
    file: Path
    suggestion: str | None
    """The class that the run's model predicts."""


def render_contact_sheet(
    label_file: Path,
    images: list[SheetImage],
    split: Split,
    new_classes: list[str],
    preprocess_config: PreprocessConfig,
) -> str:
    """Return the contact sheet as HTML, with all user-supplied text escaped.

    Args:
        label_file: The CSV file that lists `images`.
        images: The images to label, in the order of their rows.
        split: The run's split, which provides the classes and an example of each.
        new_classes: The classes that only an earlier round's labels name.
        preprocess_config: The run's region and bit depth.

    Raises:
        ImageError: One of `images` cannot be read.
    """
    source = resources.files(__package__).joinpath("contact_sheet.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(
        label_file=escape_filename(label_file.name),
        images=[
            (image, _encode_thumbnail(image.file, _FRAME_SIDE, preprocess_config))
            for image in images
        ],
        examples=_encode_examples(split, preprocess_config) | dict.fromkeys(new_classes),
        has_region=preprocess_config.region is not None,
    )


def _encode_examples(split: Split, preprocess_config: PreprocessConfig) -> dict[str, str | None]:
    """Map each class to the thumbnail of a training image, or to None if it cannot be read."""
    train = split.index.select_images(split.role == TRAIN)
    examples: dict[str, str | None] = dict.fromkeys(train.classes)
    unreadable_classes = []
    for label, indices in group_indices_by(train.label).items():
        path = train.get_path(int(indices[np.argmin(train.file_hash[indices])]))
        name = train.classes[label]
        try:
            examples[name] = _encode_thumbnail(path, _EXAMPLE_SIDE, preprocess_config)
        except ImageError:
            unreadable_classes.append(name)
    if unreadable_classes:
        logger.warning(
            f"Cannot read the run's images under {train.root}, so the contact sheet has no "
            f"example of {format_truncated_list(unreadable_classes)}."
        )
    return examples


def _encode_thumbnail(path: Path, side: int, preprocess_config: PreprocessConfig) -> str:
    """Return the data URL of the model's region of the image, in its own aspect ratio."""
    left, top, right, bottom = preprocess_config.region or (0, 0, 1, 1)
    min_size = (math.ceil(side / (bottom - top)), math.ceil(side / (right - left)))
    image = Image.fromarray(decode_image(path, min_size, preprocess_config.bit_depth))
    box = (
        math.floor(left * image.width),
        math.floor(top * image.height),
        math.ceil(right * image.width),
        math.ceil(bottom * image.height),
    )
    thumbnail = image.crop(box)
    thumbnail.thumbnail((side, side))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
