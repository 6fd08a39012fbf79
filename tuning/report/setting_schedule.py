"""The schedule of settings that population-based training (PBT) selected."""

import shlex

from ...trainers.core.uris import format_location
from .comparison import Comparison
from .tables import Cell, Table


def build_schedule_table(comparison: Comparison) -> Table:
    """Tabulate the values in effect after each change to the selected arm; empty without any."""
    arm = comparison.selection.arm if comparison.study.uses_pbt else None
    changes = arm.runs[0].config.get("setting_schedule", []) if arm else []
    keys = list(dict.fromkeys(key for change in changes for key in change["values"]))
    rows: list[list[Cell]] = []
    values: dict[str, str] = {}
    for change in changes:
        values |= {key: f"{value:.3g}" for key, value in change["values"].items()}
        rows.append([change["step"], *map(values.get, keys)])
    return Table("Winning schedule", ["from adaptation step", *keys], rows)


def describe_population(comparison: Comparison) -> list[str]:
    """Return the notes on a PBT sweep, with the command that replays the selected arm."""
    if not comparison.study.uses_pbt:
        return []
    lines = [
        "PBT names each setting by its initial values. The settings share ancestors, so they are "
        "not independent, and their intervals do not measure the effect of those values."
    ]
    if arm := comparison.selection.arm:
        run = arm.runs[0]
        if not run.config.get("setting_schedule"):
            lines.append("The selected setting kept its initial values.")
        command = "squall", "train", format_location(run.directory.config_file), "--out", "replay"
        lines.append(f"To replay the selected setting: {shlex.join(command)}")
    return lines
