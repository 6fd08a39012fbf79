"""Sweeps with known scores, and readers of a report's files."""

import csv
import itertools
from html.parser import HTMLParser

import numpy as np

from squall.tuning.config.schema import validate_config
from squall.tuning.run.train import train_run
from squall.tuning.storage.run_directory import RunDirectory
from squall.tuning.storage.sweep_directory import SweepDirectory
from squall.tuning.tracking.scores import Scores

UNSAFE_NAME = "=1+1 <script>alert(1)</script> $x_$ 100% \\input{a} [bold]"
MEAN_MIOU = {"rare": [42, 45, 47.5], "none": [40, 43, 45], "random": [41, 42, 45.5]}


def add_run(sweep, raw_config, **swept):
    """Train a run in this process and add it to the manifest, without a sweep's validation."""
    directory, name = SweepDirectory(sweep), "-".join(map(str, swept.values()))
    train_run(validate_config(raw_config | {"steps": 2} | swept), sweep / name)
    directory.manifest.keys = list(swept)
    directory.manifest.runs[name] = {key: str(value) for key, value in swept.items()}
    directory.save_manifest()


def filter_rows(path, **cells):
    return [row for row in read_csv(path) if cells.items() <= row.items()]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.links, self.text = set(), [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]
        self.links |= {value for name, value in attributes if name == "href" and value[0] != "#"}

    def handle_data(self, data):
        self.text += data


def write_synthetic_sweep(path, run, axes, compute_iou, classes=None, domains=("night", "fog")):
    """Write the records and results of a grid over `axes`, with one stage for each domain.

    `compute_iou(settings)` returns a run's final IoU, broadcastable to (domains, classes).
    """
    directory, template = SweepDirectory(path), RunDirectory(run)
    record, results = template.read_record(), template.read_results()
    classes = list(classes or results["classes"])
    shape, steps = (len(domains), len(classes)), range(5000, 10000 * len(domains) + 1, 5000)
    targets = [record["config"]["targets"][1] | {"name": name} for name in domains]
    curriculum = {"step": list(steps), "rank": [list(range(1, shape[1] + 1))] * len(steps)}
    curriculum["reward"] = [np.linspace(0, 1, shape[1]).tolist()] * len(steps)
    directory.manifest.keys = list(axes)
    for index, values in enumerate(itertools.product(*axes.values())):
        settings = dict(zip(axes, values, strict=True))
        iou = np.linspace(np.full(shape, 20), compute_iou(settings) + np.zeros(shape), shape[0] + 1)
        scores = Scores(list(domains), classes, [[name] for name in domains], iou.tolist(), [None])
        # Distinct configs make distinct arms.
        config = {"targets": targets, "seed": settings["seed"], "axes": settings | {"seed": 0}}
        copy = directory.get_run_directory(f"run-{index}")
        copy.write_record(record | {"config": record["config"] | config})
        changes = {"curriculum": curriculum, "stage_starts": [0, *steps[1::2]]}
        copy.write_results(results | scores.to_results() | changes, is_finished=True)
        directory.manifest.runs[copy.path.name] = {k: str(v) for k, v in settings.items()}
    directory.save_manifest()
    return path
