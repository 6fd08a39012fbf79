"""Locating and reading weights files without executing any code in them."""

import pickle
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from ...core.errors import InputError
from ...core.fetch import fetch_input
from ...core.paths import HUB_PREFIX
from ...core.unpickling import NUMPY_SAFE_GLOBALS
from ...core.uris import get_remote_path, parse_uri
from .hub import WEIGHTS_FILES, download_optional_file, download_weights, get_pinned_location
from .sidecars import SIDECAR_FILES, download_sidecars, read_sidecar
from .wrappers import PickleStub, flatten_tensors
from .wrappers import Tensors as Tensors

_MAX_LISTED_KEYS = 8
_READ_ERRORS = SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError, TypeError


def locate_weights(location: str | Path) -> Path:
    """Return the weights file or shard index for a path, a URI or `hf-hub:owner/name`."""
    if str(location).startswith(HUB_PREFIX):
        path = download_weights(str(location))
        for shard in list_shards(path):
            download_optional_file(get_pinned_location(str(location), path), shard.name)
        return path
    remote = parse_uri(str(location))
    path = remote.get_cache_path("inputs") if remote else Path(location).expanduser()
    _fetch_model_files(path)
    for candidate in (path, *(path / name for name in WEIGHTS_FILES)):
        if candidate.is_file():
            return candidate
    if path.is_dir():
        hint = "is it a finished run's directory?"
        raise InputError(f"{path}: contains no {WEIGHTS_FILES[0]}; {hint}")
    raise InputError(f"{path}: no such file or directory (for a hub model: {HUB_PREFIX}owner/name)")


def _fetch_model_files(path: Path) -> None:
    fetch_input(path, recursive=False)
    if get_remote_path(path) and path.is_file():
        names = *SIDECAR_FILES, *(shard.name for shard in list_shards(path))
        fetch_input(path.parent, lambda file: file.name in names, recursive=False)


def list_model_files(location: str, is_encoder: bool = False) -> list[Path]:
    """Return the weights file, its shards and the sidecar files that describe the network."""
    path = locate_weights(location)
    files = [path, *list_shards(path)]
    if not location.startswith(HUB_PREFIX):
        has_sidecars = path.stem in ("model", "pytorch_model") or path.name in WEIGHTS_FILES
        sidecars = [path.with_name(name) for name in SIDECAR_FILES if has_sidecars]
        return files + [sidecar for sidecar in sidecars if sidecar.is_file()]
    return files if is_encoder else files + download_sidecars(get_pinned_location(location, path))


def list_shards(path: Path) -> list[Path]:
    """Return the shard files that the index `path` lists; none if `path` is a weights file."""
    if not path.name.endswith(".index.json"):
        return []
    weight_map = read_sidecar(path, path.name).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{path}: invalid shard index: `weight_map` must map keys to file names")
    names = sorted(set(map(str, weight_map.values())))
    if invalid_names := [name for name in names if Path(name).name != name or not name]:
        raise InputError(f"{path}: shards must be beside the index: {format_keys(invalid_names)}")
    return [path.with_name(name) for name in names]


def read_tensors(location: str | Path) -> Tensors:
    """Read every tensor of a file or of its shards. `unwrap_network` selects a network's."""
    path = locate_weights(location)
    files = list_shards(path) or [path]
    if missing_names := [file.name for file in files if not file.is_file()]:
        raise InputError(f"{path}: missing shards: {format_keys(missing_names)}")
    return {name: tensor for file in files for name, tensor in _read_file(file).items()}


def read_header(path: Path) -> tuple[dict[str, str], list[str]]:
    """Return a safetensors file's metadata and tensor names; both are empty for other formats."""
    if not _is_safetensors(path):
        return {}, []
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}, list(file.keys())
    except _READ_ERRORS as error:
        raise _make_invalid_file_error(path, error) from error


def load_weights_strictly(module: nn.Module, tensors: Tensors, location: str | Path) -> None:
    """Load `tensors` into `module`, or raise an `InputError` that lists the mismatched keys."""
    expected = module.state_dict()
    missing = [name for name in expected if name not in tensors]
    mismatches = {
        "missing": [name for name in missing if "num_batches_tracked" not in name],
        "unexpected": [name for name in tensors if name not in expected],
        "wrong shape": [
            f"{name} {tuple(tensor.shape)}, not {tuple(expected[name].shape)}"
            for name, tensor in tensors.items()
            if name in expected and tensor.shape != expected[name].shape
        ],
    }
    if lines := [f"  {label}: {format_keys(keys)}" for label, keys in mismatches.items() if keys]:
        raise InputError("\n".join([f"{location}: the weights do not match the network", *lines]))
    module.load_state_dict(expected | tensors)


def format_keys(keys: list[str]) -> str:
    suffix = f", and {len(keys) - _MAX_LISTED_KEYS} more" if len(keys) > _MAX_LISTED_KEYS else ""
    return ", ".join(keys[:_MAX_LISTED_KEYS]) + suffix


def _read_file(path: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(path) if _is_safetensors(path) else _load_pickle(path)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path}: not a weights file, or a pickle that contains code") from error
    except _READ_ERRORS as error:
        raise _make_invalid_file_error(path, error) from error


def _is_safetensors(path: Path) -> bool:
    """Check the header too: a symlink into the hub cache resolves to a file without a suffix."""
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"' or path.suffix.lower() == ".safetensors"


def _load_pickle(path: Path) -> Tensors:
    """Load a `torch.save` file, replacing the classes of training frameworks by `PickleStub`."""
    with torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
        is_zip = zipfile.is_zipfile(path)
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with torch.serialization.safe_globals([(PickleStub, name) for name in unsafe_names]):
            return flatten_tensors(torch.load(path, map_location="cpu", weights_only=True))


def _make_invalid_file_error(path: Path, error: Exception) -> InputError:
    return InputError(f"{path}: corrupt, or not a weights file ({error!s:.120})")
