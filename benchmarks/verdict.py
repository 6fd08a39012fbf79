"""Compare the label-free verdicts of runs with their target labels, by parent directory.

python benchmarks/verdict.py runs/verdict [--verbose]
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from squall.tuning.verdict.record import VERDICT_FILE, classify_change, read_verdict

MIN_CHANGE = 2
COLUMNS = "gains", "losses", "right", "unclear", "opposite"


def count_outcomes(directory, verbose):
    """Return the outcome counts of each category, and the true change of each collapsed target."""
    counts, collapsed_changes = defaultdict(Counter), []
    for run in sorted(path.parent for path in directory.rglob(VERDICT_FILE)):
        for domain in read_verdict(run).weathers:
            if not domain.has_labels:
                continue
            change, direction = domain.after.iou - domain.before.iou, domain.label_free_direction
            if verbose:
                print(f"{run.parent.name}/{run.name} {domain.name} {change:+.1f}:", end=" ")
                print(f"{direction}: {domain.label_free_reason}")
            if domain.collapsed:
                collapsed_changes.append(round(change, 1))
            outcome = {"unclear": "unclear", classify_change(change, 0): "right"}.get(direction)
            if abs(change) > MIN_CHANGE:
                outcomes = ["gains" if change > 0 else "losses", outcome or "opposite"]
                counts[run.parent.name].update(outcomes)
            else:
                counts["small changes"].update([outcome or "opposite"])
    return counts, collapsed_changes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print every target's verdict")
    options = parser.parse_args()
    counts, collapsed_changes = count_outcomes(options.directory, options.verbose)
    small_changes = counts.pop("small changes", Counter())
    rows = counts | {"all": sum(counts.values(), Counter()), "small changes": small_changes}
    print(f"{'':18}", *(f"{column:>8}" for column in COLUMNS))
    for category, row in rows.items():
        print(f"{category:18}", *(f"{row[column]:8}" for column in COLUMNS))
    print("true changes of collapsed targets:", sorted(collapsed_changes))


if __name__ == "__main__":
    main()
