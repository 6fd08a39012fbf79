"""The NumPy globals that `torch.load(weights_only=True)` may use. None of them executes code."""

from typing import Any

import numpy as np

NUMPY_SAFE_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"},
    *(
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
        for builder in (np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0])
        for core in ("core", "_core")
    ),
]
