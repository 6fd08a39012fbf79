"""CPU seconds and peak memory of `squall report` on a large sweep with synthetic scores.

python benchmarks/report.py --settings 200 --seeds 5 --out DIR
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from squall.tuning.config import RunConfig, load_config
from squall.tuning.storage.identity import RunIdentity, compute_identity
from squall.tuning.storage.sweep_directory import SweepDirectory
from squall.tuning.tracking.scores import Scores

AGENTS = "none", "rare", "hardest", "heuscm"
OVERRIDES = ["steps=1000", "steps_per_decision=10", "eval_every=250"]
POINTS_PER_STAGE = 100


def make_synthetic_results(config: RunConfig, arm_index: int) -> dict[str, Any]:
    """Generate results of realistic size: 19 classes, four targets and every logged decision."""
    names, starts = [target.name for target in config.targets], config.stage_starts
    class_count, domain_count = len(config.class_set), len(names)
    level = np.random.default_rng(0).uniform(15, 80, class_count)
    effect = np.random.default_rng([1, arm_index]).normal(3, 2, (domain_count, class_count))
    rng = np.random.default_rng([2, arm_index, config.seed])

    def sample_iou(stages: float) -> list[Any]:
        stages_elapsed = (stages - np.arange(domain_count))[:, None]
        gain = effect * stages_elapsed.clip(0, 1) - 0.3 * (arm_index % 3) * (
            stages_elapsed - 1
        ).clip(0)
        return (level + gain + rng.normal(0, 0.7, effect.shape)).tolist()

    scores = Scores(names, list(config.class_set.names), [[name] for name in names])
    scores.iou = [sample_iou(row) for row in range(domain_count + 1)]
    scores.source_iou = [level.tolist()] * (domain_count + 1)
    scores.interim = [
        {
            "step": starts[stage] + 250 * quarter,
            "row": stage + 1,
            "iou": sample_iou(stage + quarter / 4),
        }
        for stage in range(domain_count)
        for quarter in (1, 2, 3)
    ]
    shape = domain_count * POINTS_PER_STAGE, class_count
    ranks = (level + rng.normal(0, 15, shape)).argsort().argsort() + 1
    curriculum = {
        "step": list(range(starts[0] + 10, starts[-1] + 1, 10)),
        "rank": [None] * len(ranks) if config.agent.name == "none" else ranks.tolist(),
        "pasted": (rng.integers(0, 20, shape) / 20).tolist(),
        "reward": (level / 100 + rng.normal(0, 0.05, shape)).round(4).tolist(),
    }
    metadata = {
        "label_free_score": rng.normal(60),
        "hardware": "synthetic",
        "versions": {},
        "step": starts[-1],
    }
    return scores.to_results() | metadata | {"stage_starts": starts, "curriculum": curriculum}


def write_synthetic_sweep(directory: Path, arm_count: int, seed_count: int) -> None:
    sweep, fingerprints = (
        SweepDirectory(directory),
        compute_identity(load_config("demo")).fingerprints,
    )
    sweep.manifest.keys = ["agent", "optimizer.learning_rate", "seed"]
    for arm_index in range(arm_count):
        swept = [AGENTS[arm_index % len(AGENTS)], f"{1e-4 * (1 + arm_index // len(AGENTS)):.4f}"]
        for seed in range(seed_count):
            values = dict(zip(sweep.manifest.keys, [*swept, str(seed)], strict=True))
            overrides = [f"{key}={value}" for key, value in values.items()]
            config = load_config("demo", [*OVERRIDES, *overrides])
            config = config.model_copy(update={"classes": "cityscapes"})
            run = sweep.get_run_directory(",".join(overrides))
            run.write_record(RunIdentity.from_config(config, fingerprints).to_stored())
            run.write_results(make_synthetic_results(config, arm_index), is_finished=True)
            sweep.manifest.runs[run.path.name] = values
    sweep.save_manifest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--out", type=Path, required=True, help="the sweep directory; reused if present"
    )
    options = parser.parse_args()
    if not options.out.exists():
        write_synthetic_sweep(options.out, options.settings, options.seeds)
    command = [sys.executable, "-m", "squall.tuning", "report", str(options.out)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{usage.ru_utime + usage.ru_stime:.1f} CPU seconds, {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
