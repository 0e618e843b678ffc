"""The `verify` workflow: the parity check for an existing model file."""

import logging
from contextlib import closing
from pathlib import Path

from dgdeploy.array_types import PathLike
from dgdeploy.artifacts.resolve import find_model, find_model_store
from dgdeploy.data.readers.site import read_site
from dgdeploy.errors import DgdeployError
from dgdeploy.evaluation.gate import DEFAULT_MAX_ACCURACY_DROP
from dgdeploy.evaluation.history import verify_and_log, warn_if_failed_elsewhere
from dgdeploy.evaluation.parity import check_tolerance
from dgdeploy.evaluation.results import ParityResult, SiteResult
from dgdeploy.evaluation.site import check_site, contains_evaluation_images
from dgdeploy.runtime.backends import open_backend

logger = logging.getLogger(__name__)


def verify(
    model: PathLike | None = None,
    *,
    backend: str | None = None,
    tolerance: float = DEFAULT_MAX_ACCURACY_DROP,
    min_recall: float = 0,
    run: PathLike | None = None,
    data: PathLike | None = None,
    layout: str | None = None,
    labels: bool = True,
    cuda_graphs: bool = False,
) -> ParityResult | SiteResult:
    """Check, in each domain, that a model file keeps the accuracy of its checkpoint.

    Args:
        model: A model file. By default, the latest run's `model.onnx`.
        backend: The backend's name. By default, the one that `Classifier` selects.
        tolerance: The maximum accuracy drop in any domain, from 0 to 1.
        min_recall: The minimum recall of every class, from 0 to 1. It applies over all images,
            and in each domain with enough images of the class.
        run: The model's run or bundle, if the file is not in it and it is not under `runs/`.
        data: The run's own images, if they have moved. Any other directory, manifest or recipe
            is a new site.
        layout: The meaning of each level of a site's directories. By default, the labels are the
            directories that are named like the model's classes, if there are any.
        labels: Whether to use a site's labels.
        cuda_graphs: Whether to launch a TensorRT engine's kernels as one CUDA graph.

    Returns:
        A `SiteResult` for a new site. Otherwise a `ParityResult`, which is also appended to
        `verdicts.jsonl` if that is writable.

    Raises:
        DgdeployError: If an argument is invalid, or the model, its run or its images cannot be
            read. A failed check is a result, not an error.
    """
    check_tolerance(tolerance)
    has_site_options = bool(layout) or not labels
    if has_site_options and not data:
        raise DgdeployError("--layout and --no-labels describe a new site. Pass it with --data.")
    if data and not Path(data).exists():
        raise DgdeployError(f"--data {data} does not exist.")
    model_path = find_model(model)
    store = find_model_store(model_path, run)

    if data and (has_site_options or not contains_evaluation_images(Path(data), store)):
        logger.info(f"New site: {data}")
        site = Path(data)
        backend_instance = open_backend(model_path, backend, cuda_graphs=cuda_graphs)
        with closing(backend_instance):
            return check_site(
                model_path,
                backend_instance,
                store,
                read_site(site, backend_instance.card.classes, layout, labels),
                site=site,
                tolerance=tolerance,
                min_recall=min_recall,
            )

    if data:
        logger.info(f"{data} holds the run's own images. Its evaluation images are verified.")
    result = verify_and_log(
        model_path,
        store.load_reference_set(data),
        backend=backend,
        tolerance=tolerance,
        min_recall=min_recall,
        cuda_graphs=cuda_graphs,
    )
    warn_if_failed_elsewhere(model_path, store.directory, result)
    return result
