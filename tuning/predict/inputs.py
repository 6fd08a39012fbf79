"""The inputs of `predict`: an image, a video, or a directory of both."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image

from ...trainers.core.errors import InputError
from ...trainers.data.sources.decoding import detect_white_level, extend_white_levels, read_image
from ...trainers.data.sources.directories import is_image, strip_extension, walk_files
from ...trainers.data.sources.media_files import describe_skipped_files
from ...trainers.data.sources.video import (
    STANDARD_INPUT,
    find_unused_streams,
    is_pipe,
    is_video,
    read_duration,
    read_frame_rate,
    read_video,
)

MARKER_FILE = ".squall-predictions"
"""The file that identifies an output directory of `predict`."""
OUTPUT_SUBDIRECTORIES = "labels", "overlays"


class InputFile(NamedTuple):
    name: str
    """The relative path of the output files, without an extension."""
    path: Path
    is_video: bool
    is_pipe: bool = False


class InputFrame(NamedTuple):
    source: InputFile
    read: Callable[[], Image.Image]
    """A function that decodes the frame, and raises `InputError` if the file is invalid."""
    number: int = 0
    """The 1-based frame number in a video, or 0 for an image."""
    seconds: float = 0

    @property
    def name(self) -> str:
        return f"{self.source.name}/{self.number:06d}" if self.number else self.source.name


def list_inputs(path: Path) -> tuple[list[InputFile], list[str]]:
    """Return the input files at `path`, and one warning for each reason to skip files."""
    if path == STANDARD_INPUT and os.isatty(0):
        raise InputError("-: standard input is a terminal; pipe a video into the command")
    if is_pipe(path):
        name = "stdin" if path == STANDARD_INPUT else path.stem
        return [InputFile(name, path, is_video=True, is_pipe=True)], []
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if not path.is_dir():
        source = InputFile(path.stem, path, not _is_image_file(path))
        return [source], describe_skipped_files(find_unused_streams([path] * source.is_video))
    walk = walk_files(path, include_outputs=False)
    output_directories = {
        marker.parent / name for marker in path.rglob(MARKER_FILE) for name in OUTPUT_SUBDIRECTORIES
    }
    files, skipped_files = {}, defaultdict(list, walk.skipped_files)
    for name, file in walk.files.items():
        if output_directories and output_directories.intersection(file.parents):
            skipped_files["written by Squall"].append(name)
        elif file.is_fifo():
            skipped_files["a pipe, which must be the only input"].append(name)
        elif is_image(name) or is_video(name):
            files[name] = file
        else:
            skipped_files["not a supported image or video format"].append(name)
    skipped_files |= find_unused_streams(files[name] for name in files if is_video(name))
    warnings = describe_skipped_files(skipped_files)
    if not files:
        raise InputError("\n".join([f"{path}: no images or videos", *warnings]))
    output_names = _assign_output_names(list(files))
    return [InputFile(output_names[name], files[name], is_video(name)) for name in files], warnings


def _is_image_file(path: Path) -> bool:
    """Decide by the suffix, or by the content if the suffix is unknown, as for a link's target."""
    if not (is_image(path.name) or is_video(path.name)):
        with suppress(OSError), Image.open(path):
            return True
    return is_image(path.name)


def _assign_output_names(files: list[str]) -> dict[str, str]:
    """Strip the extension of each of `files`, unless outputs would collide case-insensitively."""
    folded_files = {file.casefold() for file in files}
    directories = {str(parent) for file in folded_files for parent in PurePosixPath(file).parents}
    stem_counts = Counter(strip_extension(file).casefold() for file in files)
    output_names, used_names = {}, set()

    def has_directory_conflict(file: str, name: str) -> bool:
        suffixes = ("", ".mp4") if is_video(file) else (".png", ".jpg")
        return any(name.casefold() + suffix in directories for suffix in suffixes)

    for file in files:
        name = strip_extension(file)
        has_file_conflict = stem_counts[name.casefold()] > 1 or name.casefold() in folded_files
        if has_file_conflict or has_directory_conflict(file, name):
            name = file
        while name.casefold() in used_names or has_directory_conflict(file, name):
            name += "~"
        used_names.add(name.casefold())
        output_names[file] = name
    return output_names


def iterate_frames(inputs: list[InputFile], white_levels: tuple[int, ...]) -> Iterator[InputFrame]:
    """Yield all frames. A corrupt video yields its valid frames, then one whose `read` raises."""
    detected = detect_white_level(source.path for source in inputs if not source.is_video)
    white_levels = extend_white_levels(white_levels, detected)
    for source in inputs:
        if not source.is_video:
            yield InputFrame(source, partial(read_image, source.path, white_levels))
            continue
        try:
            for frame in read_video(source.path):
                # Convert on this thread, because the frames of one decoder share a converter.
                read = partial(_return_or_raise, frame.to_image())
                yield InputFrame(source, read, frame.number, frame.seconds)
        except InputError as error:
            yield InputFrame(source, partial(_return_or_raise, error))


def estimate_frame_count(inputs: Iterable[InputFile]) -> int:
    """Estimate the total frame count from the video headers. A pipe counts as 0."""
    frame_count = 0.0
    for _, path, is_video_file, _ in (source for source in inputs if not source.is_pipe):
        with suppress(InputError):
            frame_count += read_duration(path) * read_frame_rate(path) if is_video_file else 1
    return round(frame_count)


def _return_or_raise(result: Image.Image | InputError) -> Image.Image:
    if isinstance(result, InputError):
        raise result
    return result
