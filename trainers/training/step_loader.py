"""The batches of a stage, prefetched by threads. Under `use_shards`, only this rank's rows."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from ..core.seeding import make_rng
from ..data.batches import Crops, HostCrops, sample_host_crops
from ..data.class_sampling import RECIPE_TEMPERATURE, ClassSampler
from ..data.frames import Frames
from ..data.labelled import LabelledFrames, compute_labelled_weight, sample_labelled_crops
from ..data.token_frames import TokenFrames
from ..distributed.shards import get_shard_rows

SeedKey = tuple[int, ...]
"""A `Step.seed_key`. The key alone determines the crops, so prefetching cannot change them."""

PREFETCH_THREAD_COUNT = 2


class StepLoader:
    def __init__(
        self,
        source: Frames | None,
        targets: Sequence[Frames],
        shape: tuple[int, tuple[int, int]],
        device: torch.device,
        sampler: ClassSampler | None = None,
        temperature: float | None = None,
        labelled: Sequence[LabelledFrames] = (),
    ) -> None:
        """`shape` is (batch size, crop size), and `temperature` is for rare-class sampling."""
        self.source, self.targets = source, targets
        self.shape, self.device = shape, device
        self.sampler, self.temperature = sampler, temperature
        self.labelled = labelled
        self._pool = ThreadPoolExecutor(PREFETCH_THREAD_COUNT, "squall-crops")
        self._pending: dict[tuple[SeedKey, slice], Future[dict[str, HostCrops]]] = {}

    def prefetch_batches(self, seed_keys: Iterable[SeedKey]) -> None:
        # A cache miss runs the encoder, which must not overlap a step's patches or graph capture.
        if isinstance(self.source or self.targets[0], TokenFrames):
            return
        pending, pool = self._pending, self._pool
        keys = [(seed_key, get_shard_rows()) for seed_key in seed_keys]
        self._pending = {k: pending.get(k) or pool.submit(self._sample_batch, *k) for k in keys}

    def get_batch(self, seed_key: SeedKey, ranking: np.ndarray | None = None) -> dict[str, Crops]:
        """Return a batch. A `ranking` replaces class rarity, so the batch is sampled on demand."""
        rows = get_shard_rows()
        future = self._pending.get((seed_key, rows)) if ranking is None else None
        host_batch = future.result() if future else self._sample_batch(seed_key, rows, ranking)
        return {key: crops.to(self.device) for key, crops in host_batch.items()}

    def _sample_batch(
        self, seed_key: SeedKey, rows: slice, ranking: np.ndarray | None = None
    ) -> dict[str, HostCrops]:
        batch = {}
        if self.targets:
            batch["target"] = sample_host_crops(
                self.targets, *self.shape, make_rng(*seed_key, "target"), rows=rows
            )
        if self.source:
            rng, class_ids = make_rng(*seed_key, "source"), []
            if self.sampler and (self.temperature or ranking is not None):
                temperature = self.temperature or RECIPE_TEMPERATURE
                probabilities = self.sampler.compute_probabilities(temperature, ranking)
                class_ids = self.sampler.sample_frames(probabilities, self.shape[0], rng)
            batch["source"] = sample_host_crops([self.source], *self.shape, rng, class_ids, rows)
        if self.labelled:
            batch["labelled"] = self._sample_labelled_crops(make_rng(*seed_key, "labelled"), rows)
        return batch

    def _sample_labelled_crops(self, rng: np.random.Generator, rows: slice) -> HostCrops:
        """Sample one or more batches from the `labelled` frames of one of the stage's targets."""
        frame_counts = np.array([len(split.frames) for split in self.labelled])
        split = self.labelled[rng.choice(len(frame_counts), p=frame_counts / frame_counts.sum())]
        crop_count = self.shape[0] * math.ceil(compute_labelled_weight(self.labelled))
        return sample_labelled_crops(split, crop_count, self.shape[1], rng, rows)
