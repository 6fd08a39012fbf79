"""A default `state_dict` for plug-in classes, which stores their attributes as plain values."""

import hashlib
import inspect
import logging
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import fields, is_dataclass
from functools import reduce
from types import MemberDescriptorType, NoneType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch

_SEQUENCE_TYPES = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
_MAPPING_TYPES = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)}
_MUTABLE_TYPES = list, dict, set, deque, np.ndarray, torch.Tensor, MemberDescriptorType
# The getters and setters of modules and optimizers, torch and NumPy generators, and `Random`.
_STATE_METHODS = {"state_dict": "load_state_dict", "get_state": "set_state", "getstate": "setstate"}

logger = logging.getLogger(__name__)


class Stateful:
    """A base class that checkpoints every attribute that `weights_only` loading can restore."""

    excluded_attributes: ClassVar[tuple[str, ...]] = ()
    """Attributes that a class recomputes or stores explicitly. Subclasses add to their bases'."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors, arrays, numbers and strings, nested in lists and dicts."""
        attributes = {}
        for name, value in self._get_attributes().items():
            try:
                attributes[name] = _encode_value(value)
            except TypeError, RecursionError:
                attributes[name] = "digest", _compute_pickle_digest(value)
        return {"attributes": attributes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the attributes, and log the names of those that cannot be restored."""
        lost_names, current_values = [], self._get_attributes()
        # A checkpoint of format 1 or 2 has no attributes.
        unstored = dict.fromkeys(current_values, ("digest", None))
        for name, encoded in state.get("attributes", unstored).items():
            try:
                setattr(self, name, _decode_value(encoded, current_values.get(name)))
            except TypeError, AttributeError, ValueError, RuntimeError:
                lost_names += [] if name in state else [name]
        if lost_names:
            logger.warning(
                "%s: the checkpoint does not restore %s, so the resumed run may differ from an "
                "uninterrupted one; store the values in state_dict() and load_state_dict(), or "
                "list the names in excluded_attributes",
                type(self).__name__,
                ", ".join(lost_names),
            )

    def _get_attributes(self) -> dict[str, Any]:
        """Return the instance attributes and slots, and the mutable class attributes."""
        namespaces = [vars(cls) for cls in reversed(type(self).__mro__)]
        excluded = {name for items in namespaces for name in items.get("excluded_attributes", ())}
        attributes = {
            name: getattr(self, name)
            for namespace in namespaces
            for name, value in namespace.items()
            if isinstance(value, _MUTABLE_TYPES)
            and not name.startswith("__")
            and hasattr(self, name)
        }
        return {
            name: value
            for name, value in (attributes | vars(self)).items()
            if name not in excluded and not inspect.isroutine(value)
        }


def _encode_value(value: Any) -> tuple[str, Any]:
    """Return a tag and a payload. Raise `TypeError` if the type of `value` is unsupported."""
    cls = type(value)
    if cls in (NoneType, bool, int, float, str):
        return "scalar", value
    if isinstance(value, np.ndarray | np.generic):
        return "numpy", (torch.from_numpy(np.array(value)), isinstance(value, np.generic))
    if isinstance(value, torch.Tensor):
        return "tensor", (value.detach().clone(), value.is_cuda, value.requires_grad)
    if cls in _SEQUENCE_TYPES.values():
        return cls.__name__, ([*map(_encode_value, value)], getattr(value, "maxlen", None))
    if cls in _MAPPING_TYPES.values():
        return cls.__name__, [[*map(_encode_value, item)] for item in value.items()]
    if (names := _get_field_names(cls)) is not None or cls is SimpleNamespace:
        items = {name: _encode_value(getattr(value, name)) for name in names or vars(value)}
        return "record", (cls.__module__, cls.__qualname__, items)
    if isinstance(value, np.random.Generator):
        return "numpy_generator", _encode_value(value.bit_generator.state)
    for getter, setter in _STATE_METHODS.items():
        if hasattr(value, getter) and hasattr(value, setter):
            return getter, _encode_value(getattr(value, getter)())
    raise TypeError(f"cannot store {cls.__name__}")


def _decode_value(encoded: tuple[str, Any], current: Any) -> Any:
    """Invert `_encode_value`, or raise an exception if `current` cannot take the stored value.

    `current` is the value after `__init__`. Networks, optimisers, generators and trainable tensors
    are updated in place, so references between them stay valid.
    """
    tag, payload = encoded
    if tag == "scalar":
        return payload
    if tag == "numpy":
        array = payload[0].numpy().copy()
        return array[()] if payload[1] else array
    if tag == "tensor":
        tensor, is_cuda, requires_grad = payload
        if requires_grad and getattr(current, "shape", None) == tensor.shape:
            current.detach().copy_(tensor)
            return current
        device = "cuda" if is_cuda and torch.cuda.is_available() else "cpu"
        device = getattr(current, "device", device)
        return tensor.to(device, copy=True).requires_grad_(requires_grad)
    if tag in _SEQUENCE_TYPES:
        templates = iter(current if isinstance(current, list | tuple | deque) else ())
        items = [_decode_value(item, next(templates, None)) for item in payload[0]]
        return deque(items, payload[1]) if tag == "deque" else _SEQUENCE_TYPES[tag](items)
    if tag in _MAPPING_TYPES:
        template = current if isinstance(current, dict) else {}
        arguments = [current.default_factory] if tag == "defaultdict" else []
        mapping = _MAPPING_TYPES[tag](*arguments)
        for encoded_key, item in payload:
            key = _decode_value(encoded_key, None)
            mapping[key] = _decode_value(item, template[key] if arguments else template.get(key))
        return mapping
    if tag == "record":
        return _decode_record(payload, current)
    if tag == "numpy_generator":
        current.bit_generator.state = _decode_value(payload, None)
    elif tag in _STATE_METHODS:
        getattr(current, _STATE_METHODS[tag])(_decode_value(payload, None))
    elif payload is None or payload != _compute_pickle_digest(current):
        raise TypeError("the value has changed since __init__, and was not stored")
    return current


def _decode_record(payload: tuple[str, str, dict[str, Any]], current: Any) -> Any:
    """Rebuild a named tuple, dataclass or namespace without importing or running any code."""
    module, qualified_name, items = payload
    cls: Any = reduce(getattr, qualified_name.split("."), sys.modules.get(module))
    if _get_field_names(cls) is None and cls is not SimpleNamespace:
        raise TypeError(f"{qualified_name} is neither a named tuple nor a dataclass")
    values = {key: _decode_value(item, getattr(current, key, None)) for key, item in items.items()}
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values.values())
    record = SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def _get_field_names(cls: Any) -> list[str] | None:
    if is_dataclass(cls):
        return [field.name for field in fields(cls)]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def _compute_pickle_digest(value: Any) -> str | None:
    """Hash an unsupported value, to detect whether it changed. The bytes are never unpickled."""
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except Exception:
        return None
