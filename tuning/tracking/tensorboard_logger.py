"""TensorBoard events of one run, with one step axis for source training and all stages."""

import io
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto import summary_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from ..config import RunConfig
from ..storage.run_directory import RunDirectory
from . import tags
from .hparams import UnfinishedStatus, write_session
from .scores import Scores

_FLUSH_INTERVAL_SECONDS = 10
_DATA_CLASSES = {
    "scalars": summary_pb2.DATA_CLASS_SCALAR,
    "images": summary_pb2.DATA_CLASS_BLOB_SEQUENCE,
}


class TensorBoardLogger:
    def __init__(
        self, directory: RunDirectory, config: RunConfig, swept_values: Mapping[str, str]
    ) -> None:
        self.directory = directory
        self.class_names = config.class_set.names
        self.timeline = tags.format_timeline(config.schedule, config.stage_starts)
        components = ("model", "method", "retention", "agent")
        self.hparams = {key: getattr(config, key).name for key in components}
        self.hparams["seed"] = config.seed
        self.hparams |= {key: _parse_hparam(value) for key, value in swept_values.items()}
        self._description_suffix = f"Steps: {self.timeline}."
        if config.is_oracle:
            self.hparams["oracle"] = "yes"
            self._description_suffix += " This run is an oracle: it read its `val` labels."
        self._writer: EventFileWriter | None = None
        self._described_tags: set[str] = set()
        self._session_write_time = -math.inf

    def log_losses(self, step: int, losses: Mapping[str, float]) -> None:
        self._log_group(step, "loss", losses.items())
        if time.monotonic() - self._session_write_time >= _FLUSH_INTERVAL_SECONDS:
            self.set_status("running", step)

    def log_decision(self, step: int, stage_index: int, values: Mapping[str, Any]) -> None:
        """Log `values`, which are scalars or per-class arrays and must include a `reward` array."""
        stage_tag = tags.append_timeline(tags.STAGE, self.timeline)
        overview = {tags.REWARD: np.mean(values["reward"]), tags.STEP: step}
        self._log_scalars(step, [*overview.items(), (stage_tag, stage_index + 1)])
        for name, value in values.items():
            if np.ndim(value):
                self._log_per_class(step, name, np.asarray(value))
            else:
                self._log_group(step, "agent", [(name, value)])

    def log_scores(self, step: int, scores: Scores) -> None:
        totals = scores.compute_totals()
        overview = {tags.MEAN_MIOU: totals["mean_miou"], tags.FORGETTING: totals["forgetting"]}
        self._log_scalars(step, overview.items())
        self.log_summary(step, totals)
        self._log_group(step, "miou", zip(scores.domains, scores.miou[-1], strict=True))
        self._log_per_class(step, "iou", scores.compute_class_iou())
        self._log_per_class(step, "forgetting", scores.compute_class_forgetting())
        for domain, iou in zip(scores.domains, scores.iou[-1], strict=True):
            if iou:
                self._log_per_class(step, f"iou_{domain}", iou)

    def log_summary(self, step: int, values: Mapping[str, float | None]) -> None:
        self._log_group(step, "summary", values.items())

    def log_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        for name, pixels in images.items():
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG", compress_level=1)
            height, width, channels = pixels.shape
            image = Summary.Image(
                height=height, width=width, colorspace=channels, encoded_image_string=png.getvalue()
            )
            self._write_values(step, [self._make_value(f"pictures/{name}", "images", image=image)])

    def set_status(self, status: UnfinishedStatus, step: int) -> None:
        write_session(self.directory, self.hparams, status, step)
        self._session_write_time = time.monotonic()

    def finish_session(self, step: int, scores: Scores, label_free_score: float | None) -> None:
        self.flush()
        results = {
            tags.RESULT_MIOU: scores.compute_mean_miou(),
            tags.RESULT_FORGETTING: scores.compute_forgetting(),
            tags.RESULT_WORST_CLASS: worst[0] if (worst := scores.find_worst_class()) else None,
            tags.RESULT_LABEL_FREE_SCORE: label_free_score,
        }
        write_session(self.directory, self.hparams, "finished", step, results)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _log_per_class(self, step: int, group: str, values: Iterable[Any]) -> None:
        self._log_group(step, group, zip(self.class_names, values, strict=True))

    def _log_group(self, step: int, group: str, values: Iterable[tuple[str, Any]]) -> None:
        self._log_scalars(step, ((f"{group}/{name}", value) for name, value in values))

    def _log_scalars(self, step: int, values: Iterable[tuple[str, Any]]) -> None:
        scalars = ((tag, float(value)) for tag, value in values if value is not None)
        summaries = [self._make_value(tag, "scalars", simple_value=value) for tag, value in scalars]
        self._write_values(step, summaries)

    def _make_value(self, tag: str, plugin: str, **content: Any) -> Summary.Value:
        if tag not in self._described_tags:
            self._described_tags.add(tag)
            content["metadata"] = SummaryMetadata(
                plugin_data={"plugin_name": plugin},
                data_class=_DATA_CLASSES[plugin],
                summary_description=f"{tags.describe_tag(tag)}\n\n{self._description_suffix}",
            )
        return Summary.Value(tag=tag, **content)

    def _write_values(self, step: int, values: list[Summary.Value]) -> None:
        if self._writer is None:
            path = str(self.directory.tensorboard_directory)
            self._writer = EventFileWriter(path, flush_secs=_FLUSH_INTERVAL_SECONDS)
            # START purges the events that an interrupted attempt logged from `step` on.
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Event(wall_time=time.time(), step=step, session_log=start))
            values = [tags.build_layout(self.class_names, self.timeline), *values]
        if values:
            summary = Summary(value=values)
            self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))


def _parse_hparam(text: str) -> float | str:
    """Convert numeric `text` to a float, so that HParams shows an axis instead of check boxes."""
    try:
        return float(text)
    except ValueError:
        return text
