import shutil

import numpy as np
import pytest

from reports import (
    MEAN_MIOU,
    UNSAFE_NAME,
    write_synthetic_sweep,
)
from squall.tuning.report import contents
from squall.tuning.report.figures.canvas import RenderedFigure
from squall.tuning.run.train import train_run
from squall.tuning.storage.run_directory import RunDirectory
from squall.tuning.storage.sweep_directory import SweepDirectory
from support import TINY, make_tiny_config


@pytest.fixture(autouse=True)
def stub_figures(request, monkeypatch):
    """Skip the slow rendering of figures, unless a test requests the `figures` fixture."""
    if "figures" not in request.fixturenames:
        monkeypatch.setattr(
            contents, "render_figures", lambda *_: [RenderedFigure(b"<svg/>", b"%PDF")]
        )


@pytest.fixture
def figures():
    pass


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    targets = [TINY["targets"][0] | {"name": UNSAFE_NAME}, TINY["targets"][1]]
    train_run(make_tiny_config(targets=targets, agent="rare", eval_every=4), output_directory)
    return output_directory


@pytest.fixture
def sweep(run, tmp_path):
    """Copies of `run` with the scores of `MEAN_MIOU`; a failed, an unfinished and a waiting run."""
    directory = SweepDirectory(tmp_path / "sweep")
    directory.manifest.keys = ["agent", "seed"]
    directory.manifest.base = RunDirectory(run).read_config()
    for agent, scores in {**MEAN_MIOU, "hardest": [99, 99]}.items():
        for seed, score in enumerate(scores):
            copy = directory.get_run_directory(f"{agent}-{seed}")
            shutil.copytree(run, copy.path, ignore=shutil.ignore_patterns("*.pt", "report"))
            record, results = copy.read_record(), copy.read_results()
            record["config"] |= {"agent": {"name": agent}, "seed": seed}
            # Road's final IoU in fog, its rank in fog and every reward differ by agent and seed.
            results["iou"][-1][1][0] = float(score)
            for rank in results["curriculum"]["rank"][3:]:
                rank[0] = 1 + seed
            results["curriculum"]["reward"] = np.full((6, 11), seed / 4).tolist()
            copy.write_record(record)
            metrics = dict.fromkeys(("mean_miou", "label_free_score"), float(score))
            copy.write_results(results | metrics, is_finished=True)
            directory.manifest.runs[copy.path.name] = {"agent": agent, "seed": str(seed)}
    for name in ("hardest-0", "hardest-1"):
        directory.get_run_directory(name).results_file.rename(
            directory.get_run_directory(name).progress_file
        )
    directory.get_run_directory("hardest-0").write_failure("the mix loss is nan")
    directory.manifest.runs["hardest-2"] = {"agent": "hardest", "seed": "2"}
    directory.save_manifest()
    return directory.path


@pytest.fixture
def factorial_sweep(run, tmp_path):
    """A 2 × 2 grid. Retention adds 10 IoU; the agent adds to road only, and more with retention."""

    def compute_iou(settings):
        has_retention, seed = settings["retention"] == "squall", settings["seed"]
        gain = (settings["agent"] == "heuscm") * (4 + 8 * has_retention + 2 * seed)
        return np.array([30 + gain, 40]) + 10 * has_retention + 3 * seed

    axes = {"retention": ["none", "squall"], "agent": ["none", "heuscm"], "seed": [0, 1, 2]}
    return write_synthetic_sweep(tmp_path / "grid", run, axes, compute_iou, ["road", "car"])
