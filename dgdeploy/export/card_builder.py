"""Build a run's model card. Its temperature and OOD detector are fitted on source images only."""

import warnings

import numpy as np
import onnx
from scipy.cluster.vq import kmeans2

from dgdeploy import __version__
from dgdeploy.array_types import FloatArray
from dgdeploy.artifacts.run import Run
from dgdeploy.artifacts.seen_hashes import SeenHashes
from dgdeploy.data.index import DatasetIndex
from dgdeploy.data.loader import EVAL_BATCH_SIZE, iter_image_batches, sample_stratified
from dgdeploy.data.split import Split
from dgdeploy.export.temperature import fit_temperature
from dgdeploy.runtime.backends.onnxruntime_cpu import create_inference_function
from dgdeploy.runtime.card import ModelCard, Provenance
from dgdeploy.runtime.ood import OOD_FALSE_POSITIVE_RATE, OodDetector, l2_normalize

_MAX_CENTROID_COUNT = 32
_MIN_DISTANCE = 1e-6
_EMBEDDING_SAMPLE_SIZE = 256
_TEMPERATURE_SAMPLE_SIZE = 2048


def build_card(run: Run, split: Split, graph: onnx.ModelProto) -> ModelCard:
    """Return the card of the fp32 model of `run`. The cards of other precisions derive from it.

    Args:
        run: A finished run.
        split: The split of `run`.
        graph: The exported fp32 model, which computes the embeddings.
    """
    preprocess_config = run.metadata.pixels
    backbone, method = run.origin
    provenance = Provenance(
        run=run.metadata.id,
        checkpoint_sha256=run.result.checkpoint_sha256,
        backbone=backbone,
        method=method,
        domains=split.train.list_present_domains(),
        held_out=run.recipe.data.held_out,
        dgdeploy=__version__,
        adapted_hashes=SeenHashes.from_split(split).adapted,
    )
    infer = create_inference_function(graph.SerializeToString())

    def compute_embeddings(index: DatasetIndex) -> FloatArray:
        subset = sample_stratified(index, _EMBEDDING_SAMPLE_SIZE)
        batches = iter_image_batches(subset, preprocess_config, EVAL_BATCH_SIZE)
        return np.concatenate([infer(batch).embedding for batch in batches])

    hash_order = np.argsort(split.validation.file_hash)
    temperature_subset = split.validation.select_images(hash_order[:_TEMPERATURE_SAMPLE_SIZE])
    logits = run.load_reference_logits(temperature_subset.file_hash)
    return ModelCard(
        classes=split.index.classes,
        pixels=preprocess_config,
        precision="fp32",
        provenance=provenance,
        temperature=fit_temperature(logits, temperature_subset.label),
        ood_detector=fit_ood_detector(
            compute_embeddings(split.train), compute_embeddings(split.validation)
        ),
    )


def fit_ood_detector(
    train_embeddings: FloatArray, validation_embeddings: FloatArray
) -> OodDetector:
    """Fit an out-of-distribution detector.

    Args:
        train_embeddings: Their k-means centroids represent the training distribution.
        validation_embeddings: At most `OOD_FALSE_POSITIVE_RATE` of them exceed the threshold.
    """
    points = np.unique(l2_normalize(train_embeddings), axis=0).astype(float)
    centroid_count = min(_MAX_CENTROID_COUNT, len(points))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an empty cluster keeps its initial centroid
        centroids, _ = kmeans2(points, centroid_count, minit="points", seed=0)
    encoded_centroids = tuple(
        centroid.astype("<f2").tobytes() for centroid in l2_normalize(centroids)
    )
    uncalibrated_detector = OodDetector(encoded_centroids, 1, 1)
    distances = uncalibrated_detector.compute_distances(validation_embeddings)
    distances = distances.clip(min=_MIN_DISTANCE)
    threshold = np.quantile(distances, 1 - OOD_FALSE_POSITIVE_RATE, method="higher")
    return OodDetector(encoded_centroids, float(np.median(distances)), float(threshold))
