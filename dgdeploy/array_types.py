"""Type aliases that every layer shares."""

import os

import numpy as np
from numpy.typing import NDArray

ImageArray = NDArray[np.uint8]

FloatArray = NDArray[np.float32]

IndexArray = NDArray[np.int64]

HashArray = NDArray[np.uint64]

PathLike = str | os.PathLike[str]
