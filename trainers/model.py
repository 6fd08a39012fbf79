"""A trained model, loaded from `model.safetensors` or imported from another library."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
from PIL import Image
from torch import Tensor

from .core.atomic import open_atomic_file
from .core.errors import InputError
from .core.hardware import DeviceName, Precision, select_hardware
from .core.registry import Choice
from .data.classes import ClassSet, get_class_set
from .data.sources.decoding import read_image, scale_to_width, to_rgb
from .inference.predictor import Predictor, compute_argmax_labels
from .inference.router import decode_name
from .inference.width_selection import (
    DomainWidth,
    DomainWidths,
    WidthSelector,
    decode_domain_widths,
    encode_domain_widths,
    has_mixed_widths,
)
from .models import MODELS, Segmenter
from .models.card import RETENTION_STATE_PREFIX, ModelCard, read_card
from .models.class_rows import copy_with_class_rows, match_class_rows
from .models.importers.checkpoint import import_model
from .models.importers.files import (
    Tensors,
    load_weights_strictly,
    locate_weights,
    read_header,
    read_tensors,
)
from .models.importers.key_mapping import drop_by_prefix, select_by_prefix
from .retention.base import RetentionState
from .retention.experts.predictor import add_expert_names, build_predictor, list_experts

ImageInput = str | Path | Image.Image | np.ndarray
"""A file path, a Pillow image, or uint8 RGB pixels (H, W, 3)."""

_WIDTHS_KEY = "domain_widths"


@dataclass(frozen=True)
class Model:
    network: Segmenter
    classes: str | tuple[str, ...]
    image_width: int | None = None
    """The width to which images are scaled, unless `domain_widths` differ from each other."""
    weathers: tuple[str, ...] = ()
    """The names of the target domains that the model has been adapted to."""
    memory: RetentionState = field(default_factory=dict)
    retention: str | None = None
    """The name of the retention that produced `memory`."""
    weather_widths: Mapping[str, int | None] = field(default_factory=dict)
    """The configured width of each target, including targets that were only scored."""
    default_width: int | None = None
    """The config's top-level `image_width`."""
    classes_assumed: bool = False
    """Whether the file named no classes, so that any names of the same count match."""
    source_shares: tuple[float, ...] | None = None
    """Each class's pixel frequency in the source labels."""
    white_levels: tuple[int, ...] = ()
    """The values that mapped to 255 in training images with more than 8 bits per channel."""
    label_convention: str | None = None
    """The imported model's setting under which mask values differ from class ids."""
    domain_widths: DomainWidths = field(default_factory=dict)
    """The training width and signature of the source and of each of `weathers`."""
    labelled_checksums: tuple[int, ...] = ()
    """The checksums of the `labelled` frames that the model has been trained on."""

    @classmethod
    def load(
        cls,
        uri: str | Path,
        device: DeviceName = "auto",
        precision: Precision = "auto",
        expected_model: Choice | None = None,
    ) -> Self:
        """Load a run directory, a weights file, a library's directory or `hf-hub:owner/name`.

        If `expected_model` names the file's architecture, it supplies the settings that the weights
        do not determine, such as HRDA's `detail`, and permits importing a custom network class.
        """
        path, hardware = locate_weights(uri), select_hardware(device, precision)
        if card := read_card(*read_header(path), expected_model, path):
            tensors = read_tensors(path)
        else:
            card, tensors = import_model(uri, expected_model)
        class_count = len(get_class_set(card.classes))
        network = MODELS.build_network(card.model, class_count, pretrained=False)
        buffers = dict(network.named_buffers())
        weights = {key: buffers[key] for key in buffers if key.split(".")[-1] in ("mean", "std")}
        weights |= drop_by_prefix(tensors, RETENTION_STATE_PREFIX)
        load_weights_strictly(network, weights, path)
        state = select_by_prefix(tensors, RETENTION_STATE_PREFIX)
        memory = _unflatten_state({key: state[key].to(hardware.device) for key in state})
        memory = add_expert_names(memory, card.weathers)
        widths = decode_domain_widths(memory.pop(_WIDTHS_KEY, {})) or _infer_widths(card, memory)
        network = network.to_hardware(hardware).eval()
        return cls(network, memory=memory, domain_widths=widths, **_get_card_fields(card))

    @staticmethod
    def load_card(uri: str | Path, expected_model: Choice | None = None) -> ModelCard:
        """Load the metadata of `uri`. For a file that Squall wrote, only the header is read."""
        path = locate_weights(uri)
        card = read_card(*read_header(path), expected_model, path)
        return card or import_model(uri, expected_model)[0]

    def to_bytes(self) -> bytes:
        """Serialise the model in the format of `model.safetensors`."""
        state = self.memory
        if has_mixed_widths(self.domain_widths):
            state = state | {_WIDTHS_KEY: encode_domain_widths(self.domain_widths)}
        tensors = self.network.state_dict() | _flatten_state(state, RETENTION_STATE_PREFIX)
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        card = ModelCard(self.network.settings, **_get_card_fields(self))
        return safetensors.torch.save(copies, card.to_metadata())

    def save(self, path: Path) -> None:
        with open_atomic_file(path) as file:
            file.write(self.to_bytes())

    @property
    def class_set(self) -> ClassSet:
        return get_class_set(self.classes)

    @cached_property
    def predictor(self) -> Predictor:
        predictor = build_predictor(self.network, self.memory, self.weathers)
        has_signature = any(domain.signature for domain in self.domain_widths.values())
        if has_signature and has_mixed_widths(self.domain_widths):
            predictor.width_selector = WidthSelector(self.domain_widths, predictor.device)
        return predictor

    @property
    def experts(self) -> tuple[str, ...]:
        return self.predictor.expert_names

    def validate_classes(self, expected: ClassSet) -> None:
        rows = match_class_rows(self.class_set.names, expected.names, self.classes_assumed)
        if rows != list(range(len(self.class_set))):
            actual_names, expected_names = map(", ".join, (self.class_set.names, expected.names))
            raise InputError(f"the model's classes are {actual_names}; expected {expected_names}")

    def remap_classes(self, classes: str | tuple[str, ...]) -> Self:
        """Return a model for `classes`. Classes with the same name keep their classifier rows."""
        names = self.class_set.names
        rows = match_class_rows(names, get_class_set(classes).names, self.classes_assumed)
        model = replace(self, classes=classes, classes_assumed=False)
        if rows == list(range(self.network.classes)):
            return model
        if self.memory:
            raise InputError(
                f"the model has been adapted with the classes {', '.join(names)}, and its "
                "retention state is invalid for other classes; start from the unadapted model"
            )
        network = copy_with_class_rows(self.network, rows)
        return replace(model, network=network, source_shares=None, label_convention=None)

    def segment(self, image: ImageInput, expert: str | None = None) -> np.ndarray:
        """Return uint8 class ids (H, W). `expert`, one of `experts`, overrides the routing."""
        rgb_image = self._to_pil_image(image)
        forced = self.predictor.get_expert_weights(expert) if expert else None
        logits = self.predictor.compute_logits(self.scale_image(rgb_image, expert), forced)
        return compute_argmax_labels(logits, rgb_image.size[::-1]).byte().cpu().numpy()

    def route(self, image: ImageInput) -> dict[str, float]:
        """Return the non-zero routing weights that `segment` uses for `image`, by expert name."""
        weights = self.predictor.route_image(self.scale_image(self._to_pil_image(image)))
        return {name: weight for name, weight in zip(self.experts, weights, strict=True) if weight}

    def get_expert_width(self, expert: str | None) -> int | None:
        """Return the training width of `expert`'s domain, or `image_width` if there is none."""
        domains = self.predictor.expert_domains
        if expert in domains and domains[expert] in self.domain_widths:
            return self.domain_widths[domains[expert]].width
        return self.image_width

    def scale_image(self, image: Image.Image, expert: str | None = None) -> np.ndarray:
        """Scale `image` to the width of `expert`, or else of the image's most likely domain."""
        if not expert and (selector := self.predictor.width_selector):
            candidates = [np.asarray(scale_to_width(image, width)) for width in selector.widths]
            return candidates[selector.select_index(candidates)]
        return np.asarray(scale_to_width(image, self.get_expert_width(expert)))

    def _to_pil_image(self, image: ImageInput) -> Image.Image:
        if isinstance(image, str | Path):
            return read_image(Path(image).expanduser(), self.white_levels)
        if isinstance(image, np.ndarray):
            if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
                raise InputError(f"expected (H, W, 3) uint8, not {image.shape} {image.dtype}")
            return Image.fromarray(image)
        return to_rgb(image, self.white_levels)


def _infer_widths(card: ModelCard, memory: RetentionState) -> DomainWidths:
    """Derive `domain_widths` for a file without them: one width, or a file of format 1 or 2."""
    signatures = {
        decode_name(expert["name"]) if "name" in expert else None: expert["signature"]
        for expert in list_experts(memory)
        if "signature" in expert
    }
    widths: dict[str | None, int | None] = {
        name: card.weather_widths.get(name, card.image_width) for name in card.weathers
    }
    if None in signatures:
        is_default_used = card.weather_widths and card.default_width in widths.values()
        widths[None] = card.default_width if is_default_used else card.image_width
    return {name: DomainWidth(width, signatures.get(name, {})) for name, width in widths.items()}


def _get_card_fields(source: Model | ModelCard) -> dict[str, Any]:
    """Return the fields that `Model` and `ModelCard` have in common."""
    names = (card_field.name for card_field in fields(ModelCard))
    return {name: getattr(source, name) for name in names if name != "model"}


def _flatten_state(state: RetentionState, prefix: str) -> Tensors:
    tensors: Tensors = {}
    for key, value in state.items():
        name = prefix + key
        tensors |= {name: value} if isinstance(value, Tensor) else _flatten_state(value, f"{name}/")
    return tensors


def _unflatten_state(tensors: Tensors) -> RetentionState:
    state: RetentionState = {}
    for name, tensor in tensors.items():
        *parents, leaf = name.split("/")
        node = state
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = tensor
    return state
