"""A foundation model with a linear classifier, as the teacher of `train`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import sample_stratified
from dgdeploy.runtime.ood import l2_normalize
from dgdeploy.runtime.pixels import PreprocessConfig
from dgdeploy.training.batch import DistillationTargets
from dgdeploy.training.distillation.embedding_cache import compute_embeddings
from dgdeploy.training.distillation.linear_probe import (
    TEACHER_L2_PENALTY,
    encode_labels,
    fit_logistic_regression,
)
from dgdeploy.training.distillation.teacher import TeacherModel
from dgdeploy.training.image_cache import ImageCache

_MIN_PROBE_IMAGE_COUNT = 2000
_PROBE_IMAGES_PER_CLASS = 20


class ProbedTeacher:
    """`model`, with a classifier that is fitted on its embeddings of a sample of `train_index`."""

    def __init__(
        self, model: TeacherModel, train_index: DatasetIndex, preprocess_config: PreprocessConfig
    ) -> None:
        self._model = model
        class_count = len(train_index.classes)
        sample = sample_stratified(
            train_index, max(_MIN_PROBE_IMAGE_COUNT, _PROBE_IMAGES_PER_CLASS * class_count)
        )
        embeddings = l2_normalize(compute_embeddings(model, ImageCache(sample, preprocess_config)))
        one_hot_labels = encode_labels(sample.label, class_count)
        classifier = fit_logistic_regression(
            embeddings, one_hot_labels, np.ones(len(sample)), TEACHER_L2_PENALTY
        )
        self._weight, self._bias, self._mean_embedding = (
            torch.from_numpy(array).to(model.device_context.device)
            for array in (classifier.weight, classifier.bias, embeddings.mean(0))
        )

    def compute_targets(self, images: Tensor) -> DistillationTargets:
        """Return the centered embeddings and the logits of NCHW floats from 0 to 1."""
        embeddings = F.normalize(self._model.compute_features(images))
        return DistillationTargets(
            embeddings - self._mean_embedding, F.linear(embeddings, self._weight, self._bias)
        )
