"""The `squall predict` command."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from ...trainers.core.errors import FailedError, InputError
from ...trainers.core.hardware import Hardware, configure_training_process
from ...trainers.inference.predictor import RoutingWeights
from ..config.model_options import open_model
from ..config.resolver import parse_overrides
from ..predict.inputs import list_inputs
from ..predict.output_paths import reserve_output_paths
from ..predict.outputs import EXPERTS_FILE, PredictionDirectory
from ..predict.prediction import FrameResult, PredictionJob, PredictionOptions
from ..predict.submission import (
    SUBMISSION_SIZE,
    TEST_SET_SIZES,
    SubmissionArchive,
    select_submission_inputs,
)

_PIPE_ADVICE = (
    "the pipe contained no readable frame. MP4 and MOV need seeking; convert a stream with "
    "`ffmpeg -i INPUT -c copy -f mpegts -`"
)


def main(options: Namespace) -> int:
    inputs, warnings = list_inputs(options.images)
    for warning in warnings:
        print(f"squall: {warning}", file=sys.stderr)
    model = open_model(options.model, parse_overrides(options.overrides))
    if options.submission:
        inputs = select_submission_inputs(inputs, model.class_set)
    job_options = PredictionOptions(*(getattr(options, key) for key in PredictionOptions._fields))
    job = PredictionJob(model, inputs, job_options)
    hardware = Hardware(model.predictor.device, model.network.compute_dtype)
    if hardware.device.type == "cpu":
        configure_training_process(hardware)
    path, prefix = reserve_output_paths(options.images, inputs, options.out)
    directory = PredictionDirectory(path, prefix, model.class_set)
    if inputs[0].is_pipe:
        print(f"Writing to {path / 'labels' / prefix / inputs[0].name}", flush=True)
    expert_counts: Counter[str] = Counter()
    with directory.open_expert_log(model.experts) as log_weights:
        results = _report_progress(job, job.predict_frames(directory), log_weights, expert_counts)
        if options.submission:
            _write_submission(job, results, options.submission, directory)
        for _ in results:
            pass
    if inputs[0].is_pipe and job.errors and not expert_counts:
        raise InputError(_PIPE_ADVICE)
    location = f"{path}, under {prefix} because another input has these names" if prefix else path
    failures = f"; {len(job.errors)} failed" if job.errors else ""
    print(f"Segmented {expert_counts.total()} frames into {location}{failures}")
    converted_count = job.conversions.converted_frame_count if job.conversions else 0
    openvino_note = f"; {converted_count} frames by OpenVINO" if converted_count else ""
    print(f"Computed on {hardware}{openvino_note}")
    if job.conversions and job.conversions.error_message:
        print(f"OpenVINO conversion failed, so PyTorch was used: {job.conversions.error_message}")
    if len(model.experts) > 1 and (counts := expert_counts.most_common()):
        print(f"Experts: {', '.join(f'{name} {count}' for name, count in counts)} ({EXPERTS_FILE})")
    return 1 if job.errors else 0


def _report_progress(
    job: PredictionJob,
    results: Iterable[FrameResult],
    log_weights: Callable[[str, RoutingWeights], None],
    expert_counts: Counter[str],
) -> Iterator[FrameResult]:
    """Yield `results`, log and count their experts, and print progress and errors."""
    reported_count, total = 0, f" of about {job.frame_count}" if job.frame_count else ""
    for result in chain(results, [None]):
        for error in job.errors[reported_count:]:
            print(f"squall: {error}", file=sys.stderr)
        reported_count = len(job.errors)
        if result:
            log_weights(result.frame.name, result.routing_weights)
            expert_counts[job.model.predictor.get_top_expert(result.routing_weights)] += 1
            if sys.stderr.isatty():
                print(f"{expert_counts.total()}{total} frames", end="\r", file=sys.stderr)
            yield result


def _write_submission(
    job: PredictionJob, results: Iterable[FrameResult], server: str, directory: PredictionDirectory
) -> None:
    path = directory.output.path / f"{directory.prefix}{server}.zip"
    directory.output.validate_writable(path)
    with directory.output.open_file(path) as file, SubmissionArchive(file, server) as archive:
        for frame, size, label_png, *_ in results:
            if size != SUBMISSION_SIZE:
                raise InputError(f"{frame.name}: size {size}; {server} requires {SUBMISSION_SIZE}")
            archive.add_label(frame.name, label_png)
        if job.errors:
            raise FailedError(f"{path} was not written, because {len(job.errors)} frames failed")
    frame_count = len(job.inputs)
    print(f"Submission: {path} ({frame_count} frames; the test set has {TEST_SET_SIZES[server]})")
