"""The deterministic weights and input image of the golden logits."""

import zlib

import numpy as np


def make_seeded_tensor(key: str, shape: list[int]) -> np.ndarray:
    """Return the value of checkpoint entry `key`."""
    if key.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if len(shape) > 1:
        value = noise / np.sqrt(np.prod(shape[1:]))
    elif key.endswith(("weight", "running_var")):
        value = 1 + 0.1 * np.tanh(noise)
    else:
        value = 0.1 * noise
    return value.astype(np.float32)


def make_seeded_image(height: int, width: int) -> np.ndarray:
    """Return an already normalized batch of one image, shaped (1, 3, height, width)."""
    return np.random.RandomState(0).standard_normal((1, 3, height, width)).astype(np.float32)
