"""Unsupervised domain adaptation (UDA) methods and their registry."""

from collections.abc import Collection

from ..core.registry import Registry
from ..step import Step, StepResult
from .adversarial.advent import AdvEnt
from .adversarial.mtkt import Mtkt
from .adversarial.muhdi import MuHDi
from .adversarial.multi_dis import MultiDis
from .base import Backward, Context, Method
from .recipes import RECIPES, merge_recipes
from .self_training import SelfTraining
from .source_only import SourceOnly

__all__ = ["METHODS", "Backward", "Context", "Method", "SourceOnly", "Step", "StepResult"]


class _MethodRegistry(Registry[Method]):
    """A registry in which every recipe, and every `a+b` of recipes, is `SelfTraining`."""

    def get_class(self, name: str) -> type[Method]:
        return SelfTraining if merge_recipes(name) else super().get_class(name)

    def get_setting_names(self, name: str) -> Collection[str]:
        return merge_recipes(name) or super().get_setting_names(name)


METHODS = _MethodRegistry(
    "method",
    Method,
    {
        **dict.fromkeys(RECIPES, SelfTraining),
        "source-only": SourceOnly,
        "advent": AdvEnt,
        "muhdi": MuHDi,
        "mtkt": Mtkt,
        "multi-dis": MultiDis,
    },
)
