"""The row of a run in TensorBoard's HParams tab: hyperparameters, status and a few scores.

TensorBoard makes every scalar in a session's directory a metric, and keeps the first status that it
reads there. Therefore the session is in a subdirectory that is named after the status, contains
only the `result/` scalars, and is removed when the status changes.

No run declares the columns, so TensorBoard collects them from all sweeps under `--logdir`.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from ..storage.run_directory import RunDirectory
from .tags import RESULT_STEP

UnfinishedStatus = Literal["running", "interrupted", "stopped", "failed"]
Hparams = Mapping[str, Any]

# TensorBoard has no stopped or interrupted status; the `status` hyperparameter shows those.
_STATUSES = {
    "finished": api_pb2.STATUS_SUCCESS,
    "running": api_pb2.STATUS_RUNNING,
    "failed": api_pb2.STATUS_FAILURE,
}
_SUFFIX = ".session"
_LEADING_SCORE_COUNT = 2


def _build_session_summary(hparams: Hparams, status: str) -> list[Summary.Value]:
    start = plugin_data_pb2.SessionStartInfo()
    for key, value in {**hparams, "status": status}.items():
        field_name = "string_value" if isinstance(value, str) else "number_value"
        setattr(start.hparams[key], field_name, value)
    end = plugin_data_pb2.SessionEndInfo(status=_STATUSES.get(status, api_pb2.STATUS_UNKNOWN))
    data = plugin_data_pb2.HParamsPluginData
    plugin_data = {
        metadata.SESSION_START_INFO_TAG: data(session_start_info=start),
        metadata.SESSION_END_INFO_TAG: data(session_end_info=end),
    }
    return [
        Summary.Value(
            tag=tag, metadata=metadata.create_summary_metadata(content), tensor=metadata.NULL_TENSOR
        )
        for tag, content in plugin_data.items()
    ]


def write_session(
    directory: RunDirectory,
    hparams: Hparams,
    status: UnfinishedStatus | Literal["finished"],
    step: int,
    scores: Mapping[str, float | None] = MappingProxyType({}),
) -> None:
    """Replace the run's session. `scores` maps tags to values; the first are also hparams."""
    stale_files = _list_session_files(directory)
    present = [(tag, value) for tag, value in scores.items() if value is not None]
    # Five hyperparameter columns, sorted by name, precede the metrics and fill a laptop's screen.
    leading = {tag.partition("/")[2]: value for tag, value in present[:_LEADING_SCORE_COUNT]}
    values = _build_session_summary({**leading, **hparams}, status)
    values += (Summary.Value(tag=t, simple_value=v) for t, v in (*present, (RESULT_STEP, step)))
    event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
    # TensorBoard reads each file once, so every update needs a new file name.
    name = f"{status}/events.out.tfevents.{time.time_ns()}{_SUFFIX}"
    with directory.output.open_file(directory.tensorboard_directory / name, durable=False) as file:
        RecordWriter(file).write(event.SerializeToString())
    for path in stale_files:
        directory.output.remove_file(path)
        with suppress(OSError):
            path.parent.rmdir()


def record_status(directory: RunDirectory) -> None:
    """Update the session status from the run directory, for a process that may have been killed."""
    status, files = directory.status, _list_session_files(directory)
    if files and status not in ("finished", "waiting"):
        event = Event.FromString(next(RawEventFileLoader(str(files[-1])).Load()))
        content = event.summary.value[0].metadata.plugin_data.content
        stored = metadata.parse_session_start_info_plugin_data(content).hparams
        hparams = {key: getattr(value, value.WhichOneof("kind")) for key, value in stored.items()}
        # If the disk is full, this write must not replace the run's exception.
        with suppress(OSError):
            final_status = "interrupted" if status == "unfinished" else status
            write_session(directory, hparams, final_status, event.step)


def _list_session_files(directory: RunDirectory) -> list[Path]:
    return sorted(directory.tensorboard_directory.glob(f"*/*{_SUFFIX}"), key=lambda path: path.name)
