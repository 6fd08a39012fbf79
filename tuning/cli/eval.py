"""The `squall eval` command: IoU for labelled data, and a verdict for unlabelled data."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from ...trainers.core.outputs import OutputDirectory
from ...trainers.core.settings import compute_digest
from ...trainers.core.uris import format_location
from ...trainers.data.dataset import compute_data_fingerprints
from ...trainers.data.frames import Frames
from ...trainers.data.split_id import FingerprintKey, SplitId
from ...trainers.inference.evaluation import evaluate_predictor, get_width_selector
from ...trainers.inference.metrics import compute_optional_mean
from ...trainers.inference.predictor import Predictor
from ..config.model_options import open_model
from ..report.tables import Cell, Table
from ..report.terminal import print_table
from ..report.verdict_terminal import print_verdict
from ..storage.run_directory import RESULTS_FORMAT, RunDirectory, load_digest_cache
from ..verdict.comparison import compare_models
from ..verdict.record import VERDICT_FILE
from .eval_request import EvaluationRequest, build_request

_REPORT_FILE = "eval.json"
_SUMMARY_ROWS = {"mIoU": "miou", "classes in the mean": "classes_scored", "frames": "frames"}
_MAX_FRAMES = 128


def main(options: Namespace) -> None:
    request = build_request(options)
    if request.labelled_domains:
        _report_scores(request, options.out)
    if options.before or set(request.labelled_domains) <= {request.source_name}:
        _run_verdict(request, options.before, options.out)


def _report_scores(request: EvaluationRequest, output_directory: Path | None) -> None:
    if output := output_directory and OutputDirectory(output_directory):
        output.validate_writable(_REPORT_FILE)
    if run := request.run_directory:
        load_digest_cache(run.path)
    splits = {name: request.open_scored_frames(name) for name in request.labelled_domains}
    results = {name: _score_domain(request, name, frames) for name, frames in splits.items()}
    class_names, columns = request.model.class_set.names, list(results.values())
    rows: list[list[Cell]] = [
        [name, *(column["iou"][index] for column in columns)]
        for index, name in enumerate(class_names)
    ]
    rows += [[name, *(column[key] for column in columns)] for name, key in _SUMMARY_ROWS.items()]
    model_location = format_location(request.model_uri)
    print_table(Table(f"IoU in % of {model_location}", ["class", *results], rows))
    for name, result in results.items():
        print(f"{name}: {result['split']}; {result['resolution']}")
        if changed := " and ".join(result["changed_since_the_run"]):
            print(f"{name}: the {changed} have changed since the run wrote results.json")
    if output:
        report = {"format": RESULTS_FORMAT, "model": model_location, "classes": class_names}
        content = json.dumps(report | {"domains": results}, ensure_ascii=False)
        output.write_file(_REPORT_FILE, content + "\n")


def _score_domain(request: EvaluationRequest, name: str, frames: Frames) -> dict[str, Any]:
    predictor, domain = request.model.predictor, request.domains[name]
    iou = evaluate_predictor(predictor, frames)
    (image, label, _), split = frames[0], domain.val
    assert split and label is not None
    paths = [part.images for part in split.list_parts() if isinstance(part.images, Path)]
    location = filter(None, [split.dataset, split.condition, split.split, *paths])
    details = [" ".join(map(format_location, location)) or "generated scenes"]
    details += [f"the {request.score_on} half"] * (request.score_on != "all")
    details += [f"with rendered {domain.weather}"] * bool(domain.weather)
    details += ["against boxes"] * frames.has_boxes
    input_size, label_size = (f"{array.shape[1]}×{array.shape[0]}" for array in (image, label))
    if selector := get_width_selector(predictor, frames):
        input_size = "width " + " or ".join(str(width or "unscaled") for width in selector.widths)
    return {
        "split": ", ".join(details),
        "resolution": f"the first frame is predicted at {input_size} and scored at {label_size}",
        "changed_since_the_run": _find_changed_file_types(request, name),
        "frames": len(frames),
        "classes_scored": sum(score is not None for score in iou),
        "miou": compute_optional_mean(iou),
        "iou": iou,
    }


def _find_changed_file_types(request: EvaluationRequest, name: str) -> list[str]:
    """List which of the `images`, `labels` and `boxes` of a `val` differ from the run's."""
    if not (request.config and request.run_directory):
        return []
    # A config with only this `val`, because the training data may no longer exist.
    target = request.config.targets[0].model_copy(update={"val": request.domains[name].val})
    config = request.config.model_copy(update={"source": None, "targets": (target,), "stages": ()})
    split_id = SplitId(None if name == request.source_name else name, is_val=True)
    stored = request.run_directory.read_fingerprints()
    return [
        file_type
        for (file_type, _), digest in compute_data_fingerprints(config).items()
        if (old := stored.get(str(FingerprintKey(file_type, split_id))))
        and old["content"] != digest
    ]


def _run_verdict(
    request: EvaluationRequest, before_uri: str | None, directory: Path | None
) -> None:
    """Compare the requested model with the model at `before_uri`, or with its unadapted model."""
    names = [name for name in request.domains if name != request.source_name]
    # A run directory already contains the verdict of the run.
    if not directory or RunDirectory(directory).contains_run:
        # The digest differs between models, and between image sets of the same name.
        domains = [request.domains[name].model_dump() for name in names]
        digest = compute_digest(str(Path(request.model_uri).resolve()), before_uri, domains)
        prefix = "targets" if request.config else Path(names[0]).stem
        directory = (directory or Path.cwd()) / "verdicts" / f"{prefix}-{digest[:6]}"
    output = OutputDirectory(directory)
    output.validate_writable(VERDICT_FILE)
    unadapted = _load_unadapted_predictor(request, before_uri)
    targets, label_scores = {}, {}
    for name in names:
        if request.domains[name].val:
            targets[name] = frames = request.open_scored_frames(name)
            if unadapted:
                label_scores[name] = (
                    evaluate_predictor(unadapted, frames),
                    evaluate_predictor(request.model.predictor, frames),
                )
        if request.domains[name].has_frames:
            targets[name] = request.open_unlabelled_frames(name)
    verdict = compare_models(
        unadapted,
        request.model,
        targets,
        output,
        witness_uris=(request.model_uri, before_uri),
        label_scores=label_scores,
        max_frames=_MAX_FRAMES,
    )
    print_verdict(verdict, directory)


def _load_unadapted_predictor(request: EvaluationRequest, uri: str | None) -> Predictor | None:
    model, run = request.model, request.run_directory
    if not uri and run and run.unadapted_file.exists():
        uri = str(run.unadapted_file)
    if uri:
        unadapted = open_model(uri, request.settings)
        unadapted.validate_classes(model.class_set)
        return unadapted.predictor
    # Experts are stored as differences from the source-trained network.
    return Predictor(model.network) if "experts" in model.memory else None
