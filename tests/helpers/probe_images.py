"""Three 32x32 noise images of different brightness, for the tests of model import."""

import numpy as np
import torch

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
PIXELS //= np.array([1, 2, 4], np.uint8)[:, None, None, None]
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
