"""Recursive listing of the files in a data directory."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ...core.errors import InputError
from ...core.outputs import OutputDirectory, is_manifest

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff"),
    ".webp",
)
# Name prefixes of the metadata files that archivers and network drives create.
_SYSTEM_FILES = ("._", ".DS_Store", ".squall", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


class DirectoryListing(NamedTuple):
    files: dict[str, Path]
    """Paths keyed by relative name, in name order."""
    skipped_files: dict[str, list[str]]
    """Relative names, keyed by the reason."""


def walk_files(directory: Path, include_outputs: bool = True) -> DirectoryListing:
    """List the files below `directory`, following symbolic links that do not form a cycle.

    With `include_outputs=False`, for listing input frames, skip the files that Squall wrote and
    list a directory only once. Labels are listed under every link, because they pair by name.
    """
    if not directory.is_dir():
        cause = "not a directory" if directory.exists() else "no such directory"
        raise InputError(f"{directory}: {cause}")
    files, skipped_files, outputs = {}, defaultdict(list), []
    visits: dict[str, list[Path]] = defaultdict(list)
    for parent_name, children, file_names in os.walk(directory, True, _raise_input_error, True):
        parent = Path(parent_name)
        prefix = "".join(f"{part}/" for part in parent.relative_to(directory).parts)
        aliases = visits[os.path.realpath(parent)]
        if any(not include_outputs or parent.is_relative_to(alias) for alias in aliases):
            skipped_files["a duplicate link to a directory"].append(prefix)
            children.clear()
            continue
        aliases.append(parent)
        for name in (*children, *file_names):
            if name.startswith(".") and not name.startswith(_SYSTEM_FILES):
                skipped_files["hidden"].append(prefix + name)
        children[:] = sorted(filter(_is_visible, children))
        if not include_outputs and any(map(is_manifest, file_names)):
            outputs.append(OutputDirectory(parent))
        enclosing_outputs = [output for output in outputs if parent.is_relative_to(output.path)]
        for file_name in filter(_is_visible, file_names):
            # macOS stores names in NFD, other systems in NFC.
            name = unicodedata.normalize("NFC", prefix + file_name)
            if any(output.has_written(parent / file_name) for output in enclosing_outputs):
                skipped_files["written by Squall"].append(name)
            else:
                files[name] = parent / file_name
    sorted_skipped_files = {reason: sorted(names) for reason, names in skipped_files.items()}
    return DirectoryListing(dict(sorted(files.items())), sorted_skipped_files)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk_images(directory: Path) -> dict[str, Path]:
    """List the images below `directory`, keyed by relative name, in name order."""
    return {name: path for name, path in walk_files(directory).files.items() if is_image(name)}


def strip_extension(name: str) -> str:
    return name.rpartition(".")[0] or name


def _is_visible(name: str) -> bool:
    return not name.startswith((".", *_SYSTEM_FILES))


def _raise_input_error(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}") from error
