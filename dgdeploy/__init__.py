"""Train image classifiers for unseen domains, export them, check their parity and run them.

An edge application needs only `Classifier`. `dgdeploy.workflows` has a function for each command.
"""

from dgdeploy.errors import DgdeployError, ImageError, ModelError
from dgdeploy.runtime.classifier import Classifier
from dgdeploy.runtime.live import drop_stale_frames
from dgdeploy.runtime.postprocess import Prediction

__version__ = "0.7.1"
__all__ = [
    "Classifier",
    "DgdeployError",
    "ImageError",
    "ModelError",
    "Prediction",
    "drop_stale_frames",
]
