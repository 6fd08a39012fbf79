"""The `squall check` command."""

import shutil
from argparse import Namespace
from datetime import timedelta
from pathlib import Path

from rich.filesize import decimal

from ...trainers.core.hardware import select_hardware
from ...trainers.core.outputs import OutputDirectory, is_manifest
from ...trainers.data.dataset import ScoringData, open_data
from ...trainers.data.frames import Frames
from ..check.contact_sheet import render_contact_sheet
from ..check.estimate import CostEstimate, estimate_cost
from ..config import RunConfig
from ..report.tables import Cell, Table
from ..report.terminal import print_table
from ..run.preflight import run_preflight
from ..run.train import configure_hardware
from ..storage.output_directory import resolve_config_and_output_directory
from ..storage.run_directory import CACHE_DIRECTORY
from ..sweeps.plan import SweepPlan

_CONTACT_SHEET_FILE, _SKIPPED_FILES_LIST = "contact-sheet.png", "left-out.txt"


def main(options: Namespace) -> None:
    raw_config, directory = resolve_config_and_output_directory(
        options.config, options.overrides, options.out, "run"
    )
    plan, output = SweepPlan(raw_config), OutputDirectory(directory)
    file_names = (path.name for path in output.path.glob("*"))
    if (output.path / CACHE_DIRECTORY).is_dir() and not any(map(is_manifest, file_names)):
        output.register_existing_files([_CONTACT_SHEET_FILE])
    output.validate_writable(_CONTACT_SHEET_FILE)
    # Use a separate cache, because a run may be active in the same directory.
    temporary_cache = output.path / ".squall-check"
    try:
        _check_plan(plan, output, plan.base.cache or temporary_cache)
    finally:
        shutil.rmtree(temporary_cache, ignore_errors=True)
    if plan.keys:
        run_count = plan.sample_count * plan.runs_per_sample
        print(f"\n`squall sweep` starts {run_count} such runs.")


def _check_plan(plan: SweepPlan, output: OutputDirectory, cache: Path) -> None:
    config = configure_hardware(plan.base)
    run_preflight([config, *(run.config for run in plan.boundary_runs)], cache)
    training, scoring = open_data(config, cache / "frames")
    splits = {str(split_id): frames for split_id, (frames, _) in scoring.scans.items()}
    print_table(_build_split_table(scoring))
    _print_input_formats(splits, output)
    print_table(_build_class_table(config, scoring))
    with output.open_file(_CONTACT_SHEET_FILE) as file:
        render_contact_sheet(splits).save(file, "PNG")
    print(f"\nContact sheet: {output.path / _CONTACT_SHEET_FILE}", flush=True)
    print_table(_build_cost_table(config, estimate_cost(config, training, scoring)))
    if config.guide:
        print("The estimate excludes training the guide and labelling the targets.")


def _print_input_formats(splits: dict[str, Frames], output: OutputDirectory) -> None:
    notes = [f"  {name}: {note}" for name, frames in splits.items() for note in frames.format_notes]
    if notes:
        print("\nDetected input formats", *notes, sep="\n")
    lines = [
        f"{split_name}: {name} ({reason})\n"
        for split_name, frames in splits.items()
        for reason, names in frames.skipped_files.items()
        for name in names
    ]
    if lines:
        output.write_file(_SKIPPED_FILES_LIST, "".join(lines).encode(errors="backslashreplace"))
        print(f"\nSkipped files: {len(lines):,}, listed in {output.path / _SKIPPED_FILES_LIST}")
    else:
        output.remove_file(_SKIPPED_FILES_LIST)


def _build_split_table(data: ScoringData) -> Table:
    rows: list[list[Cell]] = []
    for split_id, (frames, scan) in data.scans.items():
        sizes = sorted({(width, height) for height, width in scan.sizes.tolist()})
        extremes = dict.fromkeys([sizes[0], sizes[-1]])
        size_range = " to ".join(f"{width}×{height}" for width, height in extremes)
        usage = frames.role + " on boxes" * frames.has_boxes
        rows.append([str(split_id), len(frames), usage, size_range])
    return Table("Frames", ["split", "count", "use", "size after scaling"], rows)


def _build_class_table(config: RunConfig, data: ScoringData) -> Table:
    columns = {}
    for split_id, (frames, scan) in data.scans.items():
        if not frames.has_boxes and (counts := scan.class_pixels.sum(0)).any():
            percents = 100 * counts / counts.sum()
            columns[str(split_id)] = [f"{value:6.2f}" if value else "absent" for value in percents]
    rows = [list(row) for row in zip(config.class_set.names, *columns.values(), strict=True)]
    return Table("Labelled pixels in %", ["class", *columns], rows)


def _build_cost_table(config: RunConfig, cost: CostEstimate) -> Table:
    activities = "encoding the frames, once", "source training", "adaptation", "scoring", "verdict"
    durations = dict(zip(activities, cost[:5], strict=True)) | {"whole run": sum(cost[:5])}
    rows: list[list[Cell]] = [
        [name, str(timedelta(seconds=round(seconds)))] for name, seconds in durations.items()
    ]
    labels = "memory", "disk for the run", "disk for decoded frames", "disk for cached features"
    rows += [[name, decimal(size)] for name, size in zip(labels, cost[5:], strict=True)]
    rows = rows if config.cache_features else rows[1:-1]
    hardware = select_hardware(config.device, config.precision)
    return Table(f"One run, estimated from a few steps ({hardware})", ["", "cost"], rows)
