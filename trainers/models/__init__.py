"""Segmentation networks. A timm model name selects that backbone with the FPN decoder."""

from ..core.errors import make_unknown_name_error
from ..core.registry import Choice, Registry
from .architectures.deeplab import DeepLabV2
from .architectures.dinov2 import Dinov2
from .architectures.frozen import Frozen
from .architectures.hrda import Hrda
from .architectures.mask_classifier import MaskClassifier
from .architectures.mit import DAFormer, SegFormer
from .architectures.smp import Smp
from .architectures.timm_backbone import TimmSegmenter, list_timm_models
from .architectures.tiny import Tiny
from .architectures.torchvision import Torchvision
from .architectures.transformers import Transformers
from .segmenter import Output, Segmenter, compute_class_probabilities, resize_maps, upsample_logits

__all__ = [
    "MODELS",
    "Output",
    "Segmenter",
    "compute_class_probabilities",
    "resize_maps",
    "upsample_logits",
]


class ModelRegistry(Registry[Segmenter]):
    def get_class(self, name: str) -> type[Segmenter]:
        if name in self.entries or ":" in name:
            return super().get_class(name)
        if name.partition(".")[0] in list_timm_models():
            return TimmSegmenter
        names = [*self.entries, *list_timm_models()]
        raise make_unknown_name_error("model", name, names, [*self.entries, "or any timm model"])

    def build_network(self, settings: Choice, class_count: int, pretrained: bool) -> Segmenter:
        return self.get_class(settings.name)(settings, class_count, pretrained)


MODELS = ModelRegistry(
    "model",
    Segmenter,
    {
        "tiny": Tiny,
        "dinov2": Dinov2,
        "daformer": DAFormer,
        "segformer": SegFormer,
        "deeplabv2": DeepLabV2,
        "hrda": Hrda,
        "frozen": Frozen,
        "transformers": Transformers,
        "mask-classifier": MaskClassifier,
        "smp": Smp,
        "torchvision": Torchvision,
    },
)
