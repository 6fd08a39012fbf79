"""Reading, merging and validating config files and presets."""

from .resolver import load_config
from .schema import RunConfig

__all__ = ["RunConfig", "load_config"]
