"""The teachers' passes over the images, and the training targets that result."""

import logging
from dataclasses import dataclass

import numpy as np

from dgdeploy.adaptation.pseudo_labels import (
    ProbeImages,
    TeacherOutputs,
    compute_pseudo_labels,
    find_objection,
    fit_teacher,
)
from dgdeploy.adaptation.site_split import SiteSplit
from dgdeploy.array_types import FloatArray, IndexArray
from dgdeploy.config.schema import Recipe, TeacherConfig
from dgdeploy.data.index import DatasetIndex, find_hash_indices
from dgdeploy.data.loader import sample_stratified
from dgdeploy.data.split import PSEUDO_LABELLED, TRAIN, VALIDATION
from dgdeploy.errors import DgdeployError
from dgdeploy.formatting import summarize_error
from dgdeploy.runtime.ood import l2_normalize
from dgdeploy.runtime.postprocess import decide_classes
from dgdeploy.training.device import DeviceContext
from dgdeploy.training.distillation.embedding_cache import compute_embeddings
from dgdeploy.training.distillation.linear_probe import (
    LinearMap,
    encode_labels,
    fit_logistic_regression,
    fit_ridge_regression,
)
from dgdeploy.training.distillation.teacher import RunTeacher, TimmTeacher
from dgdeploy.training.image_cache import ImageCache

logger = logging.getLogger(__name__)

# A sample of the source images is enough to fit and to check a linear classifier.
_MIN_SOURCE_IMAGE_COUNT = 480
_SOURCE_IMAGES_PER_CLASS = 20
_MIN_VALIDATION_IMAGE_COUNT = 300
_VALIDATION_IMAGES_PER_CLASS = 5
_HEAD_L2_PENALTY = 1e-3
_UNKNOWN_CLASS_LOGIT = -1e4


@dataclass(frozen=True)
class Targets:
    """What the student learns. Arrays have a row for each image of `index`, unless noted."""

    index: DatasetIndex
    """The frames, and the sample of source images that the teachers saw."""
    class_probabilities: FloatArray
    """One-hot for a labelled image, and the pseudo-label for an unlabelled frame."""
    pseudo_labels: IndexArray
    """The most probable class of each unlabelled frame."""
    embeddings: FloatArray | None
    """The foundation model's centered embeddings, or None if it is not the teacher."""
    head: LinearMap
    """The student's initial head: the best fit to the targets on the parent's features."""
    projector: LinearMap | None
    """Likewise, the initial map from the student's features to `embeddings`."""
    objection: str | None
    """Why the foundation model was tried and is not the teacher."""
    parent_label_accuracy: float | None
    """The parent's accuracy on the labelled frames."""
    teacher_label_accuracy: float | None
    """The teacher's cross-validated accuracy on them."""


def compute_targets(site: SiteSplit, parent: RunTeacher, recipe: Recipe) -> Targets:
    """Embed the images, choose the teacher as `recipe.adapt.teacher` says, and label the frames.

    Raises:
        DgdeployError: If an image cannot be read, or the foundation model cannot be loaded.
    """
    assert recipe.adapt
    assert recipe.teacher
    index, images = _select_probe_images(site)
    pixels = ImageCache(index, parent.run.metadata.pixels)
    foundation_model = None
    if recipe.adapt.teacher != "parent":  # loaded first, because a download can fail
        foundation_model = _load_foundation_model(recipe.teacher, parent.device_context)

    logger.info(f"Running {parent.run.directory} on {len(index):,} images")
    parent_features = compute_embeddings(parent, pixels)
    parent_logits = _compute_parent_logits(parent, parent_features, index.classes)
    teacher = fit_teacher(parent_features, images)
    embeddings = None
    objection = None
    if foundation_model:
        logger.info(f"Running {recipe.teacher.backbone} on {len(index):,} images")
        foundation_embeddings = l2_normalize(compute_embeddings(foundation_model, pixels))
        foundation = fit_teacher(foundation_embeddings, images)
        if recipe.adapt.teacher == "auto":
            parent_outputs = TeacherOutputs(parent_logits, teacher.label_accuracy)
            objection = find_objection(foundation, parent_outputs, images)
        if objection is None:
            teacher = foundation
            embeddings = foundation_embeddings - foundation_embeddings.mean(0)

    probabilities = encode_labels(images.label, images.class_count)
    probabilities[images.unlabelled] = compute_pseudo_labels(teacher, images)
    fitted = np.concatenate([images.source, images.labelled, images.unlabelled])
    features = parent_features[fitted]
    is_correct = decide_classes(parent_logits[images.labelled]) == images.label[images.labelled]
    return Targets(
        index=index,
        class_probabilities=probabilities,
        pseudo_labels=decide_classes(probabilities[images.unlabelled]),
        embeddings=embeddings,
        head=fit_logistic_regression(
            features, probabilities[fitted], np.ones(len(fitted)), _HEAD_L2_PENALTY
        ),
        projector=None
        if embeddings is None
        else fit_ridge_regression(features, embeddings[fitted]),
        objection=objection,
        parent_label_accuracy=float(is_correct.mean()) if len(is_correct) else None,
        teacher_label_accuracy=teacher.label_accuracy,
    )


def _select_probe_images(site: SiteSplit) -> tuple[DatasetIndex, ProbeImages]:
    """Return the images to embed, and their roles as indices into that index."""
    index = site.split.index
    class_count = len(index.classes)

    def sample_source(role: int, count: int) -> IndexArray:
        indices = site.list_indices(role, is_site=False)
        sample = sample_stratified(index.select_images(indices), count)
        return indices[find_hash_indices(sample.file_hash, index.file_hash[indices].tolist())]

    parts = [
        sample_source(TRAIN, max(_MIN_SOURCE_IMAGE_COUNT, _SOURCE_IMAGES_PER_CLASS * class_count)),
        sample_source(
            VALIDATION, max(_MIN_VALIDATION_IMAGE_COUNT, _VALIDATION_IMAGES_PER_CLASS * class_count)
        ),
        site.list_indices(TRAIN, is_site=True),
        site.list_indices(PSEUDO_LABELLED, is_site=True),
    ]
    probe_index = index.select_images(np.concatenate(parts))
    part_ends = np.cumsum([len(part) for part in parts])
    source, validation, labelled, unlabelled = np.split(np.arange(part_ends[-1]), part_ends[:-1])
    return probe_index, ProbeImages(
        label=probe_index.label,
        group=probe_index.group,
        class_count=class_count,
        source=source,
        validation=validation,
        labelled=labelled,
        unlabelled=unlabelled,
    )


def _load_foundation_model(config: TeacherConfig, device_context: DeviceContext) -> TimmTeacher:
    try:
        return TimmTeacher(config.backbone, config.size, device_context)
    except DgdeployError as error:
        if error.__cause__ is None:  # an unknown name or an invalid size
            raise
        raise DgdeployError(
            f"Cannot load teacher.backbone = '{config.backbone}': "
            f"{summarize_error(error.__cause__)}. Its weights are downloaded once from "
            "huggingface.co. To adapt offline, from labels alone, add --set adapt.teacher=parent."
        ) from error


def _compute_parent_logits(
    parent: RunTeacher, features: FloatArray, classes: tuple[str, ...]
) -> FloatArray:
    """Return the parent's logits in the order of `classes`, which may include new ones."""
    weight, bias = (tensor.float().cpu().numpy() for tensor in parent.model.head.fold_to_linear())
    columns = [classes.index(name) for name in parent.run.load_split().index.classes]
    logits = np.full((len(features), len(classes)), _UNKNOWN_CLASS_LOGIT, np.float32)
    logits[:, columns] = LinearMap(weight, bias).compute_outputs(features)
    return logits
