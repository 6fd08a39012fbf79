"""Allocation of output paths, such that the predictions of different inputs never collide.

An output directory's marker file records the input file of each prediction.
"""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from ...trainers.core.atomic import write_text_atomically
from ...trainers.core.errors import InputError
from ...trainers.core.locks import LOCK_FILE, hold_lock
from ...trainers.core.uris import format_location
from .inputs import MARKER_FILE, OUTPUT_SUBDIRECTORIES, InputFile

_VIDEO_ID_PREFIX = "video:"
_HASHED_BYTE_COUNT = 2**20


def reserve_output_paths(
    input_path: Path, inputs: list[InputFile], directory: Path | None
) -> tuple[Path, str]:
    """Return the output directory and the name prefix for the `inputs` found at `input_path`.

    By default each `input_path` gets a directory under `predictions/`. In an explicit `directory`,
    the prefix is a subdirectory if another input already uses the same names.
    """
    if inputs[0].is_pipe:
        # The content is unknown in advance, so every stream counts as a new video.
        input_path, input_id = Path(inputs[0].name), f"{_VIDEO_ID_PREFIX}{uuid.uuid4()}"
        file_ids = {inputs[0].name: input_id}
    else:
        file_ids = {file.name: _compute_input_id(file.path, file.is_video) for file in inputs}
        input_id = _compute_input_id(input_path, input_path.is_file() and inputs[0].is_video)
    if directory:
        return directory, _register_inputs(directory, input_path, input_id, file_ids)
    with lock_prediction_directory(root := Path("predictions").resolve()):
        candidates = (root / name for name in _generate_directory_names(input_path))
        directory = next(path for path in candidates if _is_available(path, input_id))
        return directory, _register_inputs(directory, input_path, input_id, file_ids)


@contextmanager
def lock_prediction_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and lock it against concurrent `predict` commands."""
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(directory / LOCK_FILE))
        except OSError as error:
            raise InputError(f"{directory}: cannot be written to ({error.strerror})") from error
        yield


def _register_inputs(
    directory: Path, input_path: Path, input_id: str, file_ids: dict[str, str]
) -> str:
    """Record `file_ids` in the marker file under the first conflict-free prefix, and return it."""
    marker = directory / MARKER_FILE
    for name in OUTPUT_SUBDIRECTORIES:
        # A `labels` directory without a marker may contain ground truth.
        if (directory / name).exists() and not marker.exists():
            raise InputError(f"{directory / name} was not written by Squall; choose another --out")
    with lock_prediction_directory(directory):
        record: dict[str, Any] = {"origin": input_id, "sources": {}} | _read_marker(directory)
        for index, name in enumerate(_generate_directory_names(input_path)):
            prefix = f"{name}/" if index else ""
            new_ids = {(prefix + file).casefold(): file_ids[file] for file in file_ids}
            if not _has_conflict(new_ids, record["sources"]):
                break
        record["sources"] |= new_ids
        write_text_atomically(marker, json.dumps(record))
    return prefix


def _generate_directory_names(input_path: Path) -> Iterator[str]:
    name = input_path.stem or "images"
    yield name
    yield (qualified_name := f"{input_path.parent.name}-{name}".lstrip(".-"))
    yield from (f"{qualified_name}-{suffix}" for suffix in count(2))


def _is_available(directory: Path, input_id: str) -> bool:
    is_unused = not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    return is_unused or _read_marker(directory).get("origin") == input_id


def _has_conflict(new_ids: dict[str, str], existing_ids: dict[str, str]) -> bool:
    """Return whether a name belongs to two files, or lies in the frame directory of a video."""
    ids = existing_ids | new_ids
    videos = {name for name in ids if ids[name].startswith(_VIDEO_ID_PREFIX)}
    return any(ids[name] != file_id for name, file_id in existing_ids.items()) or (
        bool(videos) and any(str(PurePosixPath(name).parent) in videos for name in ids)
    )


def _compute_input_id(path: Path, is_video: bool) -> str:
    """Identify a video by its content, and any other input by its `path`.

    Cameras reuse file names, and a shorter video would overwrite only some of the old frames.
    """
    if not (is_video and path.is_file()):
        return format_location(path)
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(_HASHED_BYTE_COUNT)).hexdigest()[:24]
    return f"{_VIDEO_ID_PREFIX}{path.stat().st_size}:{digest}"


def _read_marker(directory: Path) -> dict[str, Any]:
    try:
        return json.loads((directory / MARKER_FILE).read_bytes() or "{}")
    except FileNotFoundError, NotADirectoryError:
        return {}
    except ValueError as error:
        raise InputError(f"{directory / MARKER_FILE}: invalid JSON; use another --out") from error
