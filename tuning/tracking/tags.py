"""TensorBoard tag names and descriptions, and the layout of the Custom Scalars tab."""

import re
import textwrap
from collections.abc import Sequence
from fnmatch import fnmatchcase

from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as custom_scalars
from tensorboard.util.tensor_util import make_tensor_proto

# TensorBoard sorts tags by name, uppercase first.
MEAN_MIOU = "Overview/1 mean mIoU"
FORGETTING = "Overview/2 forgetting"
REWARD = "Overview/3 reward"
STAGE = "Overview/4 weather"
STEP = "Overview/5 step"
# The metrics of the HParams tab, which shows the first five as columns.
RESULT_MIOU = "result/1 mIoU"
RESULT_FORGETTING = "result/2 forgetting"
RESULT_WORST_CLASS = "result/3 worst class"
RESULT_LABEL_FREE_SCORE = "result/4 label-free"
RESULT_STEP = "result/5 step"

DESCRIPTIONS = {
    MEAN_MIOU: "mIoU in percent, averaged over the trained targets.",
    FORGETTING: "mIoU points lost on each target since its stage, summed over the targets. "
    "To see the last value, set Smoothing to 0 and clear 'Ignore outliers in chart scaling'.",
    REWARD: "Reward, averaged over the classes.",
    f"{STAGE}*": "Current stage, from 1. The tag lists the targets and first step of each stage.",
    STEP: "Number of completed training steps.",
    "reward/*": "Reward of the class.",
    "iou/*": "IoU of the class in percent, averaged over the trained targets.",
    "iou_*/*": "IoU of the class in percent on one target.",
    "forgetting/*": "IoU points of the class lost on each target since its stage, summed.",
    "miou/*": "mIoU in percent on one target.",
    "summary/mean_miou": "Equal to the overview's mean mIoU.",
    "summary/forgetting": "Equal to the overview's forgetting.",
    "summary/peak_forgetting": "Forgetting relative to each target's maximum since its stage.",
    "summary/worst_class_forgetting": "Maximum forgetting over the classes.",
    "summary/box_*": "The same metric for the box targets of a run that also has mask targets.",
    "summary/source_miou": "mIoU in percent on the source's `val` split.",
    "summary/label_free_score": "Final label-free score, the default objective of a search.",
    "rank/*": "Position of the class in the agent's ranking; 1 is pasted first.",
    "paste_share/*": "Fraction of the pixels of a mixed crop that were pasted from the class.",
    "logit_offset/*": "Offset that the agent adds to the logit of the class.",
    "loss_weight/*": "Weight of the class's loss, set by the agent or by its ranking.",
    "value/*": "The critic's estimate of the return of the class.",
    "fairness_weight/*": "Weight of the class in the α-fair gradient; higher for low returns.",
    "class_mode/*": "Most probable component of HeuSCM's Gaussian mixture for the class's state.",
    "agent/mixture_mode": "Most probable component of HeuSCM's Gaussian mixture for the state.",
    "agent/policy_entropy": "Entropy of the policy; 0 means a deterministic ranking.",
    "agent/*": "A scalar from the agent's `diagnostics`.",
    "loss/*": "One term of the training loss, averaged over the steps of a decision.",
    "pictures/image": "Target crops of the latest training step.",
    "pictures/mix": "The target crops with source classes pasted in.",
    "pictures/pseudo_label": "The teacher's labels for the target crops.",
    "pictures/prediction": "The student's labels for the target crops.",
}
_DEFAULT_DESCRIPTION = "A per-class value from the agent's `diagnostics`."
_MAX_TIMELINE_LENGTH = 90


def describe_tag(tag: str) -> str:
    matches = (text for pattern, text in DESCRIPTIONS.items() if fnmatchcase(tag, pattern))
    return next(matches, _DEFAULT_DESCRIPTION)


def format_timeline(stages: Sequence[Sequence[str]], starts: Sequence[int]) -> str:
    """Format the stages and their first steps, as in `night from 600, rain from 700`."""
    pairs = zip(stages, starts, strict=False)
    return ", ".join(f"{' + '.join(stage)} from {start}" for stage, start in pairs)


def append_timeline(title: str, timeline: str) -> str:
    """Append `timeline` to `title`, because scalar charts have no axis annotations."""
    return f"{title} ({textwrap.shorten(timeline, _MAX_TIMELINE_LENGTH, placeholder=' …')})"


def build_layout(class_names: Sequence[str], timeline: str) -> Summary.Value:
    """Build a layout with one tag per chart, because TensorBoard colors lines by run only."""

    def build_category(title: str, tags: dict[str, str]) -> layout_pb2.Category:
        charts = (
            layout_pb2.Chart(
                title=name, multiline=layout_pb2.MultilineChartContent(tag=[f"^{re.escape(tag)}$"])
            )
            for name, tag in tags.items()
        )
        return layout_pb2.Category(title=append_timeline(title, timeline), chart=charts)

    # Two charts per category fit side by side on a laptop screen.
    categories = [build_category("All classes", {"reward": REWARD, "forgetting": FORGETTING})]
    for name in class_names:
        class_tags = {f"{name}: {group}": f"{group}/{name}" for group in ("reward", "forgetting")}
        categories.append(build_category(name, class_tags))
    # An expanded chart fetches every run, so all classes but the first start collapsed.
    for category in categories[2:]:
        category.closed = True
    return Summary.Value(
        tag=custom_scalars.CONFIG_SUMMARY_TAG,
        metadata=SummaryMetadata(plugin_data={"plugin_name": custom_scalars.PLUGIN_NAME}),
        tensor=make_tensor_proto(layout_pb2.Layout(category=categories).SerializeToString()),
    )
