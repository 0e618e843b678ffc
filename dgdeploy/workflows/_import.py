"""The `import` workflow: create a run from a model that was trained elsewhere."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from dgdeploy.array_types import FloatArray, ImageArray, PathLike
from dgdeploy.artifacts.run import Run, check_directory_unused
from dgdeploy.config.loader import list_default_keys, with_held_out
from dgdeploy.config.schema import PRETRAINED_INPUT_SIZE, MethodConfig, Recipe
from dgdeploy.data.builder import build_preprocess_config, load_recipe_with_data, read_split
from dgdeploy.data.loader import EVAL_BATCH_SIZE, iter_image_batches
from dgdeploy.data.normalization import Preprocessing
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.import_settings import (
    check_import_settings,
    create_predict_function,
    sample_check_images,
)
from dgdeploy.export.class_order import resolve_output_indices
from dgdeploy.export.import_metadata import (
    collect_metadata,
    parse_class_names,
    resolve_preprocessing,
)
from dgdeploy.export.onnx_import import OnnxImporter
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.image_decode import Channels
from dgdeploy.runtime.system_info import get_cpu_name
from dgdeploy.training.checkpoint import encode_tensors
from dgdeploy.training.finalize import finish_run
from dgdeploy.training.models.backbones import get_pretrained_config
from dgdeploy.training.models.timm_import import TimmImporter, set_rgb_normalization
from dgdeploy.utils import filesystem


def import_model(
    file: PathLike,
    recipe: PathLike | Recipe,
    *,
    classes: Sequence[str] = (),
    channels: Channels | None = None,
    settings_check: bool = True,
    data: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Iterable[str] = (),
) -> Run:
    """Create a finished run from a timm checkpoint or an ONNX classifier, and make it the latest.

    Args:
        file: An `.onnx` file, or the weights of the recipe's `model.backbone`.
        recipe: Its `[data]` table locates the images, and `[model]` gives the input size, mean and
            standard deviation that the model was trained with.
        classes: The class name of each output. By default, those in the file's metadata, or
            else the data's classes, sorted.
        channels: The model's input channel order. By default, that in the file's metadata, or
            else "rgb".
        settings_check: Reject the model if another class order, channel order or normalization is
            significantly more accurate on the training images.
        data: A copy of the recipe's data, which overrides `data.root`.
        out: The run directory. By default, a new one under `runs/`.
        overrides: Recipe overrides, each `table.key=value`.

    Returns:
        The new run. Its model takes RGB images.

    Raises:
        DgdeployError: The file cannot be converted exactly, or does not match the settings.
    """
    start_time = time.monotonic()
    path = Path(file)
    run_directory = Path(out) if out else None
    if not path.is_file():
        raise DgdeployError(f"There is no model file at {path}.")
    if channels not in (None, "rgb", "bgr"):
        raise DgdeployError(f"channels must be 'rgb' or 'bgr', got {channels!r}.")
    if run_directory:
        check_directory_unused(run_directory)
    overrides = list(overrides)
    if "model.size" in list_default_keys(recipe, overrides):  # training's default does not apply
        overrides.append(f"model.size={PRETRAINED_INPUT_SIZE}")
    recipe = load_recipe_with_data(recipe, overrides, data)
    recipe = Recipe(recipe.data, recipe.model, MethodConfig("erm"), augment=recipe.augment)
    # This rejects an unknown backbone name before the data is read.
    pretrained_config = get_pretrained_config(recipe.model.backbone)
    split = read_split(recipe.data)
    recipe = with_held_out(recipe, split.list_held_out_domains())
    preprocess_config = build_preprocess_config(recipe, split)
    data_classes = split.index.classes

    importer: OnnxImporter | TimmImporter
    if path.suffix.lower() == ".onnx":
        importer = OnnxImporter(path, preprocess_config, len(data_classes))
    else:
        importer = TimmImporter(path, recipe.model, len(data_classes))
    metadata = collect_metadata(path, importer.metadata)
    default_preprocessing = Preprocessing(pretrained_config.mean, pretrained_config.std)
    preprocessing = resolve_preprocessing(recipe.model, channels, metadata, default_preprocessing)
    output_indices = resolve_output_indices(data_classes, classes, parse_class_names(metadata))
    sample = sample_check_images(split.train)
    probe_batch = next(iter_image_batches(sample, preprocess_config, EVAL_BATCH_SIZE))

    if isinstance(importer, OnnxImporter):
        onnx_model = importer.build_model(preprocessing, output_indices, probe_batch)
        checkpoint_bytes = onnx_model.SerializeToString()
        infer = create_inference_function(checkpoint_bytes)

        def compute_logits(pixels: ImageArray) -> FloatArray:
            return infer(pixels).logits

    else:
        recipe = set_rgb_normalization(recipe, preprocessing)
        model = importer.build_model(
            recipe, split.train, preprocessing, output_indices, probe_batch
        )
        checkpoint_bytes = encode_tensors(model.state_dict())

        def compute_logits(pixels: ImageArray) -> FloatArray:
            return importer.compute_logits(pixels, preprocessing)[:, output_indices]

    if settings_check:
        predict = create_predict_function(
            importer.compute_logits, sample, preprocess_config, output_indices
        )
        check_import_settings(predict, sample.label, data_classes, output_indices, preprocessing)

    run = Run.create_in_directory(
        recipe, split, preprocess_config, run_directory, imported=path.name
    )
    with run.acquire_lock():
        filesystem.write_file(run.checkpoint, checkpoint_bytes)
        finish_run(
            run, split, compute_logits, hardware_description=get_cpu_name(), start_time=start_time
        )
    run.make_latest()
    return run
