"""The correlation of each label-free reward and observation column with a class's true IoU.

    python benchmarks/reward.py camvid4 --set data_root=DIR --set score_on=dev --set seed=100

Trains with random rankings, and scores the current target every `--every` decisions. `level` is the
correlation across classes; `change` is that of the differences between two scorings.
"""

import argparse
from pathlib import Path

import numpy as np

from squall.agents.oracle_labels import LabelledPixels
from squall.envs import REWARDS, Column, CurriculumEnv
from squall.trainers.data.dataset import open_data
from squall.trainers.inference.predictor import Predictor
from squall.tuning.config import load_config
from squall.tuning.run.source_training import load_or_train_source_network

COLUMNS = list(Column)[Column.SOURCE_CONFIDENCE : Column.SCORE]
SCORED_FRAME_COUNT = 32


def record_signals(config, choices, interval):
    """Yield each stage's signals (time, class, signal) and the true IoU (time, class)."""
    cache = config.cache or Path("runs/cache")
    training, scoring = open_data(config, cache / "frames")
    network, _ = load_or_train_source_network(config, training, cache, lambda step, losses: None)
    env, rng = CurriculumEnv(config, training, network), np.random.default_rng(config.seed)
    observation, _ = env.reset(seed=config.seed)
    for names, steps in zip(config.schedule, config.stage_steps, strict=True):
        rewards = [REWARDS.get_class(settings.name)(settings, env.trainer) for settings in choices]
        signals, true_iou, splits = [], [], [scoring.targets[name] for name in names]
        for decision in range(-(-steps // config.steps_per_decision)):
            if decision % interval == 0:
                measured = [reward.measure(observation) for reward in rewards]
                signals.append(np.column_stack([*measured, observation[:, COLUMNS]]))
                student = Predictor(env.trainer.student)
                iou = LabelledPixels.from_splits(student, splits, SCORED_FRAME_COUNT).compute_iou()
                true_iou.append(np.array(iou, float))
            observation, *_ = env.step(rng.permutation(network.classes))
        yield np.array(signals), np.array(true_iou)


def compute_correlations(stages, transform):
    signals, true_iou = (
        np.concatenate([*map(transform, series_list)]) for series_list in zip(*stages, strict=True)
    )
    is_finite = np.isfinite(true_iou)
    return np.corrcoef(true_iou[is_finite], signals[is_finite].T)[0, 1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--every", type=int, default=4, help="decisions between two scorings")
    parser.add_argument("--guide", help="a trained model, for the reward guide-agreement")
    options = parser.parse_args()
    names = "teacher-agreement", "prototypes", "restyled-source"
    choices = [REWARDS.parse_settings(name) for name in names]
    if options.guide:
        choices.append(REWARDS.parse_settings({"name": "guide-agreement", "guide": options.guide}))
    stages = list(
        record_signals(load_config(options.config, options.overrides), choices, options.every)
    )
    transforms = np.asarray, lambda series: np.diff(series, axis=0), lambda s: s[-1:] - s[:1]
    names = [*(settings.name for settings in choices), *(column.name.lower() for column in COLUMNS)]
    print(f"{'':18}  level  change  change over a stage")
    for name, *row in zip(
        names, *(compute_correlations(stages, transform) for transform in transforms), strict=True
    ):
        print(f"{name:18}", *(f"{value:6.2f} " for value in row))


if __name__ == "__main__":
    main()
