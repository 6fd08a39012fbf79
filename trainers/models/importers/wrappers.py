"""Extraction of one network's tensors from a training framework's checkpoint."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...core.errors import InputError

Tensors = dict[str, Tensor]

# DataParallel, torch.compile, FSDP and activation checkpointing each add a level to the keys.
_WRAPPER_LEVEL = re.compile(r"(?<![^.])(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_NETWORK_COPY = re.compile(r"(?<![a-z])(ema|swa|mic|teacher|imnet|averaged?|callbacks)(?![a-z])")
_TRAINING_STATE = re.compile(r"criterion|loss|metric|n_averaged|^(mean|std)$")
_MODULE_DICTS = "_parameters", "_buffers", "_modules"


class PickleStub:
    """The replacement for a class named in a pickle. It builds a dict, so no foreign code runs."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def flatten_tensors(checkpoint: Any) -> Tensors:
    """Return every tensor in nested dicts and pickled modules, by dotted key."""
    visited_ids = set()

    def iterate_tensors(value: Any, key_path: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield ".".join(key_path), value.detach()
        elif isinstance(value, Mapping) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            non_persistent_keys = getattr(value, "_non_persistent_buffers_set", ())
            for mapping in (value, *(getattr(value, name, {}) for name in _MODULE_DICTS)):
                for key, child in mapping.items():
                    if key not in non_persistent_keys:
                        yield from iterate_tensors(child, (*key_path, str(key)))

    return dict(iterate_tensors(checkpoint, ()))


def unwrap_network(tensors: Tensors, submodules: tuple[str, ...], location: str | Path) -> Tensors:
    """Return the state dict of the one network that has all `submodules`, or an empty dict.

    A student is preferred to its EMA teacher and other copies.
    """
    tensors = {_WRAPPER_LEVEL.sub("", key): tensor for key, tensor in tensors.items()}
    prefixes = set.intersection(*(_find_prefixes(tensors, name) for name in submodules))
    copies = {prefix for prefix in prefixes if _NETWORK_COPY.search(prefix.lower())}
    prefixes = prefixes - copies or prefixes
    prefixes = {prefix for prefix in prefixes if not prefix.startswith(tuple(prefixes - {prefix}))}
    if len(prefixes) > 1:
        raise InputError(f"{location}: contains several networks: {', '.join(sorted(prefixes))}")
    return {
        key.removeprefix(prefix): tensor
        for prefix in prefixes
        for key, tensor in tensors.items()
        if key.startswith(prefix) and _is_network_key(key.removeprefix(prefix))
    }


def get_wrapper_normalization(tensors: Tensors) -> Tensors:
    """Return a normalizing wrapper's `mean` and `std` buffers as (3, 1, 1), for RGB in [0, 1]."""
    buffers = {
        name: tensor.float().view(3, 1, 1)
        for key, tensor in tensors.items()
        if (name := key.rpartition(".")[2]) in ("mean", "std") and tensor.numel() == 3
    }
    if len(buffers) < 2:
        return {}
    max_value = 255 if buffers["mean"].max() > 1 else 1
    return {name: buffer / max_value for name, buffer in buffers.items()}


def _find_prefixes(tensors: Tensors, submodule: str) -> set[str]:
    pattern = re.compile(rf"(?<![^.]){submodule}\.")
    return {key[: match.start()] for key in tensors for match in pattern.finditer(key)}


def _is_network_key(key: str) -> bool:
    first_level = key.partition(".")[0]
    return not (_NETWORK_COPY.search(first_level) or _TRAINING_STATE.search(first_level))
