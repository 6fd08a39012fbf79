"""The base of every typed config."""

import hashlib
import json
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from .errors import InputError, make_unknown_name_error
from .paths import Location as Location
from .paths import is_path_field, resolve_paths

Fraction = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """Immutable settings that reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys_and_resolve_paths(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                raise make_unknown_name_error("key", key, cls.model_fields)
        path_keys = values.keys() & cls.get_path_keys()
        return values | {key: resolve_paths(values[key]) for key in path_keys}

    @classmethod
    @cache
    def get_path_keys(cls) -> tuple[str, ...]:
        return tuple(key for key, field in cls.model_fields.items() if is_path_field(field))


def validate_ascending_bounds(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise InputError(f"the lower bound must come first in {list(bounds)}")
    return bounds


def compute_digest(*values: object) -> str:
    """Return a truncated SHA-256 of the JSON-like `values`, which is equal in every process."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
