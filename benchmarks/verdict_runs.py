"""Train short runs with gains and losses on labelled targets, for benchmarks/verdict.py to score.

python benchmarks/verdict_runs.py demo --seed 0 --out runs/verdict
python benchmarks/verdict_runs.py bdd --data-root DIR --out runs/verdict   # DIR has BDD/ and MSRS/
"""

import argparse
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from squall.trainers.core.errors import FailedError
from squall.tuning import train
from squall.tuning.config import load_config

MSRS_CLASSES = [
    *("background", "car", "person", "bike", "curve"),
    *("car stop", "guardrail", "cone", "bump"),
]
DATASETS = {
    "bdd": ("BDD", "cityscapes", "clear", ["night", "rain", "snow"]),
    "msrs": ("MSRS", MSRS_CLASSES, "day", ["night"]),
}
MIC = {"method": "mic", "retention": "none"}
STATIC_FRAME_COUNT = 8


def build_config(dataset, data_root):
    if dataset == "demo":
        config = load_config("demo", ["classes=scenes", "steps=40"]).model_dump(
            mode="json", exclude_defaults=True
        )
        return config | {"agent": "none"}
    directory, classes, source, targets = DATASETS[dataset]

    def build_split(condition, split):
        path = data_root / directory / condition / split
        return {"images": str(path), "labels": f"{path}annot"}

    return {
        "base": "small",
        "classes": classes,
        "source": build_split(source, "train"),
        "targets": [
            {"name": name, "images": build_split(name, "train")["images"], "val": val}
            for name in targets
            for val in [build_split(name, "val")]
        ],
        "source_steps": 500,
        "steps": 30,
    }


def write_static_target(target, directory, rng):
    """Write noisy copies of one `val` frame of `target`, and return them as a labelled target."""
    image_file = rng.choice(sorted(Path(target["val"]["images"]).iterdir()))
    pixels, split = np.asarray(Image.open(image_file)), {}
    for name in ("images", "labels"):
        split[name] = str(directory / name)
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(STATIC_FRAME_COUNT):
        noisy = pixels * rng.uniform(0.9, 1.1) + rng.normal(0, 4, pixels.shape)
        Image.fromarray(noisy.clip(0, 255).astype("u1")).save(directory / f"images/{index}.png")
        label_file = Path(target["val"]["labels"]) / f"{image_file.stem}.png"
        shutil.copyfile(label_file, directory / f"labels/{index}.png")
    return {"name": target["name"], "images": split["images"], "val": split}


def train_variants(dataset, config, output_directory):
    """Train each variant into `output_directory`/CATEGORY/DATASET-VARIANT-SEED."""

    def train_variant(category, variant, changes):
        directory = output_directory / category / f"{dataset}-{variant}-{config['seed']}"
        if not (directory / "verdict.json").exists():
            with suppress(FailedError):
                train(config | changes, directory)
        return directory

    joint = {"stages": [[target["name"] for target in config["targets"]]]}
    if dataset == "demo":
        for retention in ("none", "squall"):
            for agent in ("none", "heuscm"):
                changes = {"retention": retention, "agent": agent}
                run = train_variant("demo", f"{retention}-{agent}", changes)
    else:
        run = train_variant(dataset, "default", {})
        train_variant(dataset, "mic", joint | MIC)
        high_rate = {"optimizer": {"learning_rate": 1e-3}, "steps": 15}
        train_variant(dataset, "high-rate", joint | MIC | high_rate)
        # An undertrained model has more to gain from adaptation.
        short_source = {"source_steps": 60, "steps": 90, "retention": "none"}
        train_variant(dataset, "short-source", joint | short_source)
        train_variant(dataset, "short-source-mic", joint | short_source | MIC | {"steps": 60})

    source_free = {"source": None, "source_free": True, "source_steps": 0, "steps": 20}
    # A model file outside its run directory has no stored witness.
    model_file = output_directory / f"{dataset}-{config['seed']}.safetensors"
    shutil.copyfile(run / "unadapted.safetensors", model_file)
    starts = {"source-free": run / "unadapted.safetensors", "source-free-file": model_file}
    for category, start in starts.items():
        changes = source_free | {"start": str(start)}
        train_variant(category, "default", changes | {"method": "squall"})
        train_variant(category, "mic", changes | joint | MIC)
    for camera in range(0 if dataset == "demo" else 3):
        rng = np.random.default_rng([config["seed"], camera])
        directory = output_directory / "static-frames" / f"{dataset}-{config['seed']}-{camera}"
        targets = [write_static_target(t, directory / t["name"], rng) for t in config["targets"]]
        changes = {"start": str(starts["source-free"]), "targets": targets, "steps": 12}
        train_variant("static", f"camera{camera}", source_free | MIC | changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", choices=["demo", *DATASETS])
    parser.add_argument("--data-root", type=Path, default=Path())
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, default=Path("runs/verdict"))
    options = parser.parse_args()
    output_directory = options.out.resolve()
    config = build_config(options.dataset, options.data_root.resolve())
    config |= {"cache": str(output_directory / "cache"), "resources": {"cpus": 1}}
    for seed in options.seed:
        train_variants(options.dataset, config | {"seed": seed}, output_directory)


if __name__ == "__main__":
    main()
