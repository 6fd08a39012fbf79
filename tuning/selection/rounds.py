"""One round of `squall select`. A round adds files, and replaces only `selection.csv`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch
from pandas import DataFrame
from PIL import Image

from ...trainers.core.errors import InputError
from ...trainers.core.outputs import OutputDirectory
from ...trainers.core.settings import compute_digest
from ...trainers.core.uris import format_location
from ...trainers.data.batches import to_image_tensor
from ...trainers.data.cache import ArrayCache
from ...trainers.data.frames import Frames, select_evenly_spaced
from ...trainers.data.progress import track_progress
from ...trainers.data.scan import scan_frames
from ...trainers.data.sources.decoding import encode_png, read_image
from ...trainers.data.sources.directories import strip_extension, walk_images
from ...trainers.data.sources.domains import Domain
from ...trainers.data.sources.entry import Entry
from ...trainers.data.sources.video import read_frame
from ...trainers.data.splits import open_split
from ...trainers.model import Model
from ...trainers.training.resolution import validate_settings
from ..config.model_options import open_model
from ..config.resolver import parse_overrides
from ..report.csv_tables import to_csv
from ..report.tables import Cell, Table
from ..report.terminal import print_table
from ..storage.guards import lock_directory
from .ranking import TokenSample, rank_frames, sample_tokens
from .tool_files import ToolFiles

SELECTION_FILE = "selection.csv"
_IMAGES, _LABELS, _IMPORT = _SUBDIRECTORIES = "images", "model-labels", "import"
_COLUMNS = ["round", "rank", "image", "source", "frame"]
_SPLIT_KEYS = "every", "frames_per_second", "image_list", "include", "offset"
_MAX_STEM_BYTES = 120
_MAX_CANDIDATE_COUNT = 1000


def select_round(
    model_uri: str, images: Path, frame_count: int, directory: Path | None, overrides: Sequence[str]
) -> DataFrame:
    """Add `frame_count` frames of `images` to `directory`, and return their rows of the table."""
    settings = parse_overrides(overrides)
    split = {key: settings.pop(key) for key in _SPLIT_KEYS if key in settings}
    domain = validate_settings(Domain, split | {"images": images})
    model = open_model(model_uri, settings)
    candidates = _open_frames(domain, model)
    for warning in candidates.skipped_file_warnings:
        print(warning)
    name = f"{images.stem}-{compute_digest(format_location(images))[:6]}"
    output = OutputDirectory(directory or Path("selections", name))
    with lock_directory(output.path):
        _validate_directory(output)
        output.remove_temporary_files()
        earlier = replace(candidates, entries=_list_earlier_entries(output.path))
        if not (selected := _choose_frames(model, candidates, earlier, frame_count)):
            raise InputError(f"{images}: every frame is already in {output.path / _IMAGES}")
        table = _write_round(output, model, selected)
    print_table(table.drop_empty_columns())
    if len(selected) < frame_count:
        print(f"Only {len(selected)} distinct frames were not selected before.")
    return DataFrame(table.rows, columns=table.header).astype({"frame": "Int64"})


def _open_frames(domain: Domain, model: Model) -> Frames:
    settings = model.class_set, model.image_width, "all", ArrayCache.create_temporary()
    return open_split(domain, domain, "unlabelled", *settings, model.white_levels)


def _validate_directory(output: OutputDirectory) -> None:
    output.validate_writable(SELECTION_FILE)
    for name in () if output.has_written(SELECTION_FILE) else _SUBDIRECTORIES:
        if (output.path / name).exists():
            raise InputError(f"{output.path / name} is not from `select`; choose another --out")


def _list_earlier_entries(directory: Path) -> list[Entry]:
    files = walk_images(directory / _IMAGES) if (directory / _IMAGES).exists() else {}
    return [Entry(name, path) for name, path in files.items()]


def _choose_frames(model: Model, pool: Frames, earlier: Frames, frame_count: int) -> Frames:
    """Rank evenly spaced frames of `pool`. Frames with equal pixels count as one frame."""
    indices = select_evenly_spaced(pool, max(_MAX_CANDIDATE_COUNT, 2 * frame_count + len(earlier)))
    pool = replace(pool, entries=[pool.entries[index] for index in indices])
    used_checksums, entries = set(_list_checksums(earlier)), []
    for entry, checksum in zip(pool.entries, _list_checksums(pool), strict=True):
        entries += [entry] * (checksum not in used_checksums)
        used_checksums.add(checksum)
    if not (candidates := replace(pool, entries=entries)):
        return candidates
    samples = _sample_frames(model, candidates), _sample_frames(model, earlier)
    return replace(pool, entries=[entries[index] for index in rank_frames(*samples, frame_count)])


def _list_checksums(frames: Frames) -> list[int]:
    return scan_frames(frames, "frames").checksums[:, 1].tolist() if frames else []


@torch.no_grad()
def _sample_frames(model: Model, frames: Frames) -> list[TokenSample]:
    samples = []
    with track_progress("Ranking frames", len(frames)) as update_progress:
        for index in range(len(frames)):
            image = to_image_tensor(frames[index].image[None], model.predictor.device)
            samples.append(sample_tokens(model.predictor.select_network(image), image))
            update_progress(len(samples))
    return samples


def _write_round(output: OutputDirectory, model: Model, frames: Frames) -> Table:
    used_names = {path.name for name in _SUBDIRECTORIES for path in output.path.glob(f"{name}/*")}
    number = next(number for number in count(1) if f"round-{number}" not in used_names)
    round_name, tool_files = f"round-{number}", ToolFiles(model.class_set)
    rows: list[list[Cell]] = []
    with output.stage_files() as staging:
        for name in (_IMAGES, _LABELS):
            (staging / name / round_name).mkdir(parents=True)
        for rank, entry in enumerate(frames.entries, 1):
            image, source, frame_number = _read_original(entry, frames)
            labels = model.segment(image)
            # Annotation tools drop the directory, so the file name alone must be unique.
            file_name = f"r{number}-{rank:02d}-{_make_stem(source, frame_number)}.png"
            (staging / _IMAGES / round_name / file_name).write_bytes(encode_png(image))
            label_png = encode_png(Image.fromarray(labels))
            (staging / _LABELS / round_name / file_name).write_bytes(label_png)
            tool_files.add_frame(file_name, image, labels)
            rows.append([number, rank, f"{_IMAGES}/{round_name}/{file_name}", source, frame_number])
        tool_files.write_files(staging / _IMPORT / round_name)
        title = f"Round {number} in {format_location(output.path)}"
        content = to_csv(table := Table(title, _COLUMNS, rows)).encode(errors="replace")
        if (old_file := output.path / SELECTION_FILE).exists():
            content = old_file.read_bytes() + content.partition(b"\n")[2]
        (staging / SELECTION_FILE).write_bytes(content)
    return table


def _read_original(entry: Entry, frames: Frames) -> tuple[Image.Image, str, int | None]:
    """Return the full-size frame, the relative name of its file, and its number in a video."""
    assert entry.image
    if not (position := entry.video_position):
        return read_image(entry.image, frames.white_levels), entry.name, None
    # A video that is not in a directory has a constant name without its extension.
    name = entry.name.rpartition("/")[0]
    source = entry.image.name if name == "video" else name
    return read_frame(entry.image, position), source, position.number


def _make_stem(source: str, frame_number: int | None) -> str:
    stem = re.sub(r"[\W_]+", "-", strip_extension(source)).strip("-")
    stem = stem.encode()[-_MAX_STEM_BYTES:].decode(errors="ignore")
    return f"{stem}-{frame_number:06d}" if frame_number else stem
