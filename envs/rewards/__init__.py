"""Per-class rewards. Only `OracleIou` reads the labels of a `val`."""

from ...trainers.core.registry import Registry
from .base import Reward
from .guide_agreement import GuideAgreement
from .labelled_iou import LabelledIou
from .oracle_iou import OracleIou
from .prototypes import Prototypes
from .restyled_source import RestyledSource
from .teacher_agreement import TeacherAgreement

__all__ = ["REWARDS", "OracleIou", "Reward"]

REWARDS = Registry(
    "reward",
    Reward,
    {
        "teacher-agreement": TeacherAgreement,
        "prototypes": Prototypes,
        "restyled-source": RestyledSource,
        "guide-agreement": GuideAgreement,
        "labelled-iou": LabelledIou,
        "oracle-iou": OracleIou,
    },
)
