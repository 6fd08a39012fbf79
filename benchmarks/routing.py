"""The mIoU of a `retention: squall` run with its router, and with each forced expert.

python benchmarks/routing.py RUN --rendered clear+fog night+rain
"""

import argparse
from dataclasses import dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.batches import to_image_tensor
from squall.trainers.data.dataset import open_data
from squall.trainers.data.frames import Frames
from squall.trainers.data.synthetic.weather import render_weather
from squall.trainers.inference.evaluation import evaluate_predictor
from squall.trainers.inference.metrics import compute_optional_mean
from squall.trainers.inference.predictor import Predictor
from squall.trainers.model import Model
from squall.trainers.training.cached_features import attach_feature_cache
from squall.tuning.config import load_config


@dataclass(frozen=True, kw_only=True)
class RenderedFrames(Frames):
    added_weather: str

    def __getitem__(self, index):
        frame = super().__getitem__(index)
        image = render_weather(self.added_weather, frame.image, make_rng(index))
        return frame._replace(image=image)


def print_row(name, routed, frames):
    forced = (routed.build_expert_network(index) for index in range(len(routed.expert_names)))
    scores = (
        evaluate_predictor(predictor, frames) for predictor in (routed, *map(Predictor, forced))
    )
    images = (to_image_tensor(frames[i].image[None], routed.device) for i in range(len(frames)))
    counts = np.sum([routed.compute_routing_weights(image).tolist() for image in images], 0)
    print(f"{name:12}", *(f"{compute_optional_mean(iou):5.1f}" for iou in scores), counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    summary = "scored frames with rendered weather, as SPLIT+WEATHER; the source's split is `clear`"
    parser.add_argument("--rendered", nargs="*", default=[], help=summary)
    parser.add_argument("--every", type=int, default=2, help="the stride of the rendered frames")
    parser.add_argument("--cache", type=Path, help="the run's `cache`")
    options = parser.parse_args()
    model, config = Model.load(options.run), load_config(options.run / "config.yaml")
    with TemporaryDirectory() as directory:
        data, scoring = open_data(config, (options.cache or Path(directory)) / "frames")
        attach_feature_cache(config, data, model.network)
        splits = {"clear": scoring.source, **scoring.targets}
        for name in options.rendered:
            split, weather = name.split("+")
            values = {field.name: getattr(splits[split], field.name) for field in fields(Frames)}
            values["entries"] = values["entries"][:: options.every]
            splits[name] = RenderedFrames(**values, added_weather=weather)
        print("mIoU when routed, and with:", *model.predictor.expert_names, "[frames per expert]")
        for name, frames in splits.items():
            print_row(name, model.predictor, frames)


if __name__ == "__main__":
    main()
