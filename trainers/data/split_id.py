"""Typed keys for the splits of a run and for their fingerprints."""

import re
from typing import Literal, NamedTuple

FileType = Literal["images", "labels", "references", "boxes"]


class SplitId(NamedTuple):
    target: str | None = None
    """The name of the target domain, or `None` for the source domain."""
    is_val: bool = False
    is_labelled: bool = False
    """Whether the split is a target's `labelled`."""

    def __str__(self) -> str:
        """Return the display name, which is unique for each `SplitId`."""
        title = "source" if self.target is None else f"target {self.target}"
        if self.is_val or self.is_labelled:
            return f"{title} ({'val' if self.is_val else 'labelled'})"
        is_ambiguous = re.search(r" \((val|labelled)\)( \(train\))*\Z", title)
        return f"{title} (train)" if is_ambiguous else title


class FingerprintKey(NamedTuple):
    file_type: FileType
    split_id: SplitId

    def __str__(self) -> str:
        """Return the key that `run.json` stores, such as `labels of target night (val)`."""
        return f"{self.file_type} of {self.split_id}"
