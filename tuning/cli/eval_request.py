"""The input of `squall eval`: a model, and domains from a config or from command-line options."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...trainers.core.errors import InputError
from ...trainers.data.cache import ArrayCache
from ...trainers.data.frames import Frames
from ...trainers.data.sources.domains import Domain, Role, Split, Target
from ...trainers.data.splits import open_split
from ...trainers.model import Model
from ...trainers.models.label_convention import validate_label_convention
from ...trainers.training.resolution import validate_settings
from ..config import RunConfig, load_config
from ..config.model_options import ModelOptions, open_model
from ..config.resolver import parse_overrides
from ..storage.run_directory import RunDirectory

_DATA_OPTIONS = "images", "labels", "boxes", "dataset", "root", "split", "condition"


@dataclass(frozen=True)
class EvaluationRequest:
    model_uri: str
    model: Model
    settings: dict[str, Any]
    """The `ModelOptions` with which `model` was opened."""
    domains: dict[str, Domain]
    widths: dict[str, int | None]
    config: RunConfig | None = None
    source_name: str | None = None
    """The key of the source in `domains`, which differs from every target name."""

    @property
    def labelled_domains(self) -> list[str]:
        return [name for name, domain in self.domains.items() if domain.val]

    @property
    def score_on(self) -> str:
        return self.config.score_on if self.config else "all"

    @property
    def run_directory(self) -> RunDirectory | None:
        """The run directory whose model `model_uri` refers to, if any."""
        path = Path(self.model_uri).expanduser().absolute()
        run = RunDirectory(path if path.is_dir() else path.parent)
        return run if path in (run.path, run.model_file) and run.contains_run else None

    def open_scored_frames(self, name: str) -> Frames:
        split = self.domains[name].val
        assert split
        validate_label_convention(self.model.label_convention, split)
        return self._open_frames(name, split, "scored", None)

    def open_unlabelled_frames(self, name: str) -> Frames:
        cache = ArrayCache.create_temporary()
        return self._open_frames(name, self.domains[name], "unlabelled", cache)

    def _open_frames(self, name: str, split: Split, role: Role, cache: ArrayCache | None) -> Frames:
        domain, width, classes = self.domains[name], self.widths[name], self.model.class_set
        levels = self.model.white_levels
        frames = open_split(domain, split, role, classes, width, self.score_on, cache, levels)
        for warning in frames.skipped_file_warnings:
            print(f"{name}: {warning}")
        return frames


def build_request(options: Namespace) -> EvaluationRequest:
    split = {key: value for key in _DATA_OPTIONS if (value := getattr(options, key))}
    return _build_split_request(options, split) if split else _build_config_request(options)


def _build_split_request(options: Namespace, split: dict[str, object]) -> EvaluationRequest:
    if options.config:
        raise InputError(f"CONFIG cannot be combined with --{next(iter(split))}")
    settings = parse_overrides(options.overrides)
    if split.keys() == {"images"}:
        name = options.images.name or "images"
        target = validate_settings(Target, {"name": name, **split})
    else:
        name, label_map = options.dataset or "images", settings.pop("label_map", None)
        target = validate_settings(Target, {"name": name, "val": split | {"label_map": label_map}})
    model = open_model(options.model, settings)
    widths = {name: model.image_width}
    return EvaluationRequest(options.model, model, settings, {name: target}, widths)


def _build_config_request(options: Namespace) -> EvaluationRequest:
    run = RunDirectory(Path(options.model).expanduser())
    if not (options.config or run.config_file.is_file()):
        raise InputError(f"{options.model} is not a run; pass a CONFIG, --images or --dataset")
    config = load_config(options.config or run.config_file, options.overrides)
    settings = {key: getattr(config, key) for key in ModelOptions.model_fields}
    del settings["image_width"]
    model = open_model(options.model, settings)

    domains: dict[str, Domain] = {target.name: target for target in config.targets}
    source_name = "source (clear)"
    while source_name in domains:
        source_name += "*"
    domains = ({source_name: config.source} if config.source else {}) | domains
    widths: dict[str, int | None] = dict.fromkeys(domains, config.image_width)
    if options.config and not config.image_width:
        default_width = model.default_width if model.weather_widths else model.image_width
        widths = {name: model.weather_widths.get(name, default_width) for name in domains}
    widths = {name: domain.image_width or widths[name] for name, domain in domains.items()}
    # A config that changes the width of a trained target overrides the model's width selection.
    trained_widths = {name: domain.width for name, domain in model.domain_widths.items() if name}
    if any(widths.get(name, width) != width for name, width in trained_widths.items()):
        model = replace(model, domain_widths={})
    return EvaluationRequest(options.model, model, settings, domains, widths, config, source_name)
