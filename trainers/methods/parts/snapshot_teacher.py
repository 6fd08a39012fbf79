"""Self-training in rounds: a frozen snapshot of the teacher labels whole images, like a guide.

A crop of a large vehicle can be misclassified as a wall, and an EMA teacher reinforces the error.
"""

from ...data.cache import ArrayCache
from ...data.stage import Stage
from ...inference.predictor import Predictor
from ...models import Segmenter
from ...models.copies import copy_with_overrides, get_trainable_parameters
from .guide import Guide, GuideLabeler, GuideModel


class SnapshotTeacher(GuideLabeler):
    """A copy of `teacher` with a temporary label cache. Both are discarded after one round."""

    def __init__(self, teacher: Segmenter, student: Segmenter, stage: Stage) -> None:
        parameters = {
            name: teacher.get_parameter(name).clone() for name in get_trainable_parameters(student)
        }
        self.network = network = copy_with_overrides(teacher, parameters)
        network.logit_offsets.zero_()
        guide = Guide("snapshot", lambda: GuideModel(Predictor(network)))
        targets = [target.frames for target in stage.targets]
        super().__init__(guide, targets, ArrayCache.create_temporary())
