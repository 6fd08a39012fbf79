"""Retention methods, which prevent the forgetting of earlier target domains."""

from ..core.registry import Registry
from .base import Retention
from .experts.retention import SquallRetention
from .paper.retention import PaperRetention

__all__ = ["RETENTIONS", "Retention"]

RETENTIONS = Registry(
    "retention", Retention, {"none": Retention, "paper": PaperRetention, "squall": SquallRetention}
)
