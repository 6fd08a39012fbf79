"""Validation of masks for a model whose training masks did not contain plain class ids."""

from ..core.errors import InputError
from ..data.sources.domains import Split


def validate_label_convention(label_convention: str | None, split: Split | None) -> None:
    """Require a `label_map` for the masks of `split` if the model has a `label_convention`.

    The masks may follow that convention or contain class ids, and a wrong guess shifts every class.
    """
    if label_convention and split and split.labels and not split.label_map:
        raise InputError(
            f"{split.labels}: the model was trained with {label_convention}, so the mask values "
            "may not be its class ids. Set `label_map` (in a command: --set label_map=...) to "
            "`reduce-labels` if 0 is unlabelled and 1 is the first class, to `class-ids` if 0 is "
            "the first class, or to a mapping from values to class names"
        )
