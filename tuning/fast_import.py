"""Faster imports of large packages such as PyTorch, for command-line processes."""

import atexit
import gc
from importlib import import_module
from types import ModuleType


def import_without_gc(name: str, package: str | None = None) -> ModuleType:
    """Import `name` with the garbage collector off, which saves a quarter of the import time."""
    gc.disable()
    try:
        return import_module(name, package)
    finally:
        gc.freeze()
        gc.enable()
        # Triton prints leak warnings if objects are still frozen at exit.
        atexit.register(gc.unfreeze)
