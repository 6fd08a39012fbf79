"""Score one stage on cached features against the number and the choice of labelled frames.

python benchmarks/selection.py bdd3 --data-root DIR --cache DIR
python benchmarks/selection.py msrs --data-root DIR --cache DIR --seeds 100 101 --splits 3 \
    --arms none select:10 even:10 rare-classes:10 entropy:10

The stored labels of the night training frames stand in for the labelling. A strategy sees the
tokens, and the predictions of the run without labels. The student is scored on `val`; with
`--splits`, on training frames that no strategy may choose.
"""

import argparse
import json
import time
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from squall.trainers.core.seeding import make_rng, seed_torch_rng
from squall.trainers.data.batches import to_image_tensor
from squall.trainers.data.dataset import open_data
from squall.trainers.inference.evaluation import compute_confusion_matrix
from squall.trainers.inference.metrics import compute_class_iou, compute_optional_mean
from squall.trainers.inference.predictor import compute_argmax_labels
from squall.trainers.models.copies import copy_with_shared_encoder
from squall.trainers.training.cached_features import attach_feature_cache
from squall.trainers.training.trainer import Trainer
from squall.tuning.config import load_config
from squall.tuning.report.intervals import compute_paired_difference
from squall.tuning.run.source_training import load_or_train_source_network
from squall.tuning.selection.ranking import rank_frames, sample_tokens

DIRECTORIES = {"bdd3": "BDD", "msrs": "MSRS"}
# MSRS consists of runs of near-duplicates, which a split must not separate.
BLOCK_LENGTHS = {"bdd3": 1, "msrs": 18}
ARMS = "none", "select:5", "select:10", "select:20", "all", "random:20", "even:10"
SCORED_FRACTION, MIN_FRAME_COUNT = 0.4, 10


def choose_by_rare_classes(samples, count):
    """Collect uncertain tokens of every predicted class, with diminishing returns."""
    masses = torch.stack([(p * (1 - p.amax(1, keepdim=True))).sum(0) for _, p in samples])
    chosen = []
    for _ in range(count):
        scores = (masses[chosen].sum(0) + masses).log1p().sum(1)
        scores[chosen] = -torch.inf
        chosen.append(int(scores.argmax()))
    return chosen


def choose_by_entropy(samples, count):
    entropies = [torch.special.entr(sample.probabilities).sum() for sample in samples]
    return torch.stack(entropies).topk(count).indices.tolist()


def choose_evenly(samples, count):
    return ((np.arange(count) + 0.5) * len(samples) / count).astype(int)


STRATEGIES = {
    "select": lambda samples, count: rank_frames(samples, [], count),
    "even": choose_evenly,
    "random": lambda samples, count: torch.randperm(len(samples))[:count].tolist(),
    "rare-classes": choose_by_rare_classes,
    "entropy": choose_by_entropy,
}


class Experiment:
    def __init__(self, options):
        night = options.data_root / DIRECTORIES[options.preset] / "night"
        self.labelled = {"images": f"{night}/train", "labels": f"{night}/trainannot"}
        self.overrides = [f"data_root={options.data_root}", "stages=[night]", "compile=false"]
        self.options, self.seed = options, options.seeds[0]
        self.config, self.data, self.scoring_data = self.open_run(self.labelled)

    def open_run(self, labelled):
        overrides = [*self.overrides, *self.options.overrides, f"seed={self.seed}"]
        overrides.append(f"targets.night.labelled={json.dumps(labelled)}")
        config = load_config(self.options.preset, overrides)
        return config, *open_data(config, self.options.cache / "frames")

    def load_source_network(self, seed):
        self.seed, config = seed, self.config.model_copy(update={"seed": seed})
        self.source_network, _ = load_or_train_source_network(
            config, self.data, self.options.cache, lambda *_: None
        )
        attach_feature_cache(self.config, self.data, self.source_network)

    def split_frames(self, seed, split_index):
        """Return the indices of the candidates, and the frames to score on."""
        frames = self.data.labelled["night"].frames
        if not self.options.splits:
            return np.arange(len(frames)), self.scoring_data.targets["night"]
        blocks = np.arange(len(frames)) // BLOCK_LENGTHS[self.options.preset]
        order = make_rng(seed, split_index).permutation(blocks[-1] + 1)
        is_scored = np.isin(blocks, order[: round(SCORED_FRACTION * len(order))])
        entries = [frames.entries[index] for index in np.flatnonzero(is_scored)]
        return np.flatnonzero(~is_scored), replace(frames, entries=entries)

    def train_student(self, indices):
        names = [self.data.labelled["night"].frames.entries[index].name for index in indices]
        config, data, _ = self.open_run(self.labelled | {"include": names} if names else None)
        student = copy_with_shared_encoder(self.source_network)
        trainer = Trainer(config, data, student, self.seed)
        while not trainer.stage_finished:
            trainer.train_step(None)
        return student.eval()

    def load_tokens(self, frames, index):
        tokens = self.source_network.encoder.fetch_tokens(frames[index].image)
        return to_image_tensor(tokens[None], self.source_network.mean.device)

    @torch.no_grad()
    def compute_scores(self, student, frames):
        """Return the mIoU, and the mean IoU of the classes in at least `MIN_FRAME_COUNT` frames."""
        confusions = []
        for index in range(len(frames)):
            logits = student(self.load_tokens(frames, index)).logits + student.logit_offsets
            labels = torch.tensor(frames[index].label, device=logits.device)
            predictions = compute_argmax_labels(logits, labels.shape)
            confusions.append(compute_confusion_matrix(labels, predictions, student.classes))
        counts = torch.stack(confusions).cpu().numpy()
        iou, is_common = compute_class_iou(counts.sum(0)), counts.any(2).sum(0) >= MIN_FRAME_COUNT
        common_iou = list(compress(iou, is_common))
        return {"miou": compute_optional_mean(iou), "common": compute_optional_mean(common_iou)}

    def iterate_scores(self, seed):
        """Yield the split index, the arm and the scores of each run of `seed`."""
        self.load_source_network(seed)
        unlabelled_student = self.train_student([])
        frames = self.data.labelled["night"].frames
        inputs = (self.load_tokens(frames, index) for index in range(len(frames)))
        samples = [sample_tokens(unlabelled_student, tokens) for tokens in inputs]
        for split_index in range(self.options.splits or 1):
            candidates, scored_frames = self.split_frames(seed, split_index)
            for arm in self.options.arms:
                name, _, count = arm.partition(":")
                indices = candidates
                if count:
                    with seed_torch_rng(seed, split_index, arm):
                        pool = [samples[index] for index in candidates]
                        indices = np.sort(candidates[STRATEGIES[name](pool, int(count))])
                student = unlabelled_student if arm == "none" else self.train_student(indices)
                yield split_index, arm, self.compute_scores(student, scored_frames)


def print_summary(scores, baseline):
    means = {arm: np.mean(list(values.values())) for arm, values in scores.items()}
    for arm, values in scores.items():
        line = f"{arm:16} {means[arm]:.1f}"
        for other in sorted(scores.keys() & {"none", baseline} - {arm}):
            line += f"; minus {other}: {compute_paired_difference(values, scores[other])}"
        if scores.keys() >= {"none", "all"}:
            fraction = (means[arm] - means["none"]) / (means["all"] - means["none"])
            line += f"; {fraction:.0%} of the gap"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("preset", choices=DIRECTORIES)
    parser.add_argument("--data-root", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--splits", type=int, default=0, help="random splits for each seed")
    parser.add_argument("--arms", nargs="+", default=ARMS, help="none, all or STRATEGY:COUNT")
    parser.add_argument("--baseline", default="select:10")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    experiment = Experiment(options)
    scores = {metric: {arm: {} for arm in options.arms} for metric in ("miou", "common")}
    for seed in options.seeds:
        for split_index, arm, values in experiment.iterate_scores(seed):
            for metric, value in values.items():
                scores[metric][arm][seed, split_index] = value
            row = {"seed": seed, "split": split_index, "arm": arm, **values}
            print(json.dumps(row | {"cpu_seconds": round(time.process_time())}), flush=True)
    for metric, metric_scores in scores.items():
        print(metric)
        print_summary(metric_scores, options.baseline)


if __name__ == "__main__":
    main()
