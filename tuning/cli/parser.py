"""The argument parser of all commands. This module must not import PyTorch."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from ...trainers.core.errors import InputError
from ...trainers.core.uris import resolve_location

_SUMMARIES = {
    "train": "Train one run, without Ray.",
    "sweep": "Train every run of the config's sweep on Ray Tune.",
    "report": "Write tables, plots and an HTML page for a run or a sweep.",
    "check": "Check data and config; estimate time, memory and disk.",
    "pretrain": "Train one policy on many short runs at once, on Ray.",
    "eval": "Score a model on labelled images, or compute a verdict without labels.",
    "predict": "Write labels and overlays for images and videos.",
    "select": "Choose frames to label, and write the model's predictions for them.",
    "export": "Write a model as ONNX, and verify the predictions.",
    "sort": "Cluster a directory of images and videos into target domains.",
}


def build_parser() -> ArgumentParser:
    summary = "Continual domain adaptation of segmentation to adverse weather."
    parser = ArgumentParser(prog="squall", description=summary)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _SUMMARIES.items():
        subparsers.add_parser(name, help=summary, description=summary)
    commands = subparsers.choices
    for name in ("train", "sweep", "check", "pretrain"):
        _add_run_options(commands[name], name)
    _add_report_options(commands["report"])
    _add_eval_options(commands["eval"])
    _add_predict_options(commands["predict"])
    _add_select_options(commands["select"])
    _add_export_options(commands["export"])
    _add_sort_options(commands["sort"])
    return parser


def _add_run_options(parser: ArgumentParser, command: str) -> None:
    if command == "sweep":
        summary = "a YAML file or a preset (demo)"
        parser.add_argument("config", metavar="CONFIG", nargs="?", default="demo", help=summary)
    else:
        parser.add_argument("config", metavar="CONFIG", help="a YAML file or a preset")
    summary = "the directory or URI to write or continue (default: under runs/, named after CONFIG)"
    _add_path(parser, "--out", summary)
    _add_overrides(parser, "override one dotted key of the config")
    if command == "pretrain":
        parser.add_argument("--updates", type=_parse_count, default=100, help="default: 100")
        summary = "further configs to practise on, with the first one's agent"
        parser.add_argument("other_configs", metavar="OTHER", nargs="*", help=summary)
        summary = "concurrent runs (default: as many as fit)"
        parser.add_argument("--actors", type=_parse_count, help=summary)
    if command in ("sweep", "pretrain"):
        parser.add_argument("--address", help="join this Ray cluster instead of starting one")


def _add_report_options(parser: ArgumentParser) -> None:
    _add_path(parser, "directory", "the directory of a run or a sweep")
    _add_path(parser, "--out", "default: report/ inside DIR")
    summary = "the baseline runs, such as agent=random"
    parser.add_argument("--baseline", metavar="KEY=VALUE,...", help=summary)
    for option, summary in (
        ("--only", "keep the runs that have one of the listed values of each listed key"),
        ("--exclude", "omit the runs that have all listed values; may be repeated"),
    ):
        parser.add_argument(
            option, action="append", default=[], metavar="KEY=VALUE,...", help=summary
        )
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        nargs=2,
        dest="names",
        metavar=("KEY=VALUE,...", "NAME"),
        help="show NAME instead of these settings; may be repeated",
    )


def _add_eval_options(parser: ArgumentParser) -> None:
    _add_model_options(parser, "the directory for eval.json, or for the verdict and its images")
    summary = "score every `val` of CONFIG (default: the run's)"
    parser.add_argument("config", metavar="CONFIG", nargs="?", help=summary)
    _add_path(parser, "--images", "a directory or video, instead of CONFIG; alone, for a verdict")
    _add_path(parser, "--labels", "the masks of --images")
    _add_path(parser, "--boxes", "the boxes of --images, instead of masks")
    summary = "the verdict's baseline (default: the unadapted model)"
    parser.add_argument("--before", metavar="MODEL", help=summary)
    parser.add_argument("--dataset", help="instead of a CONFIG: cityscapes, acdc, ...")
    _add_path(parser, "--root", "the directory of --dataset")
    parser.add_argument("--split", help="default: the standard validation split")
    parser.add_argument("--condition", help="a subset of --dataset, such as night")


def _add_predict_options(parser: ArgumentParser) -> None:
    _add_model_options(parser, "default: under predictions/, named for IMAGES")
    summary = "an image, a video, a directory, a pipe, or - for a video on standard input"
    parser.add_argument("images", type=_parse_path_or_pipe, metavar="IMAGES", help=summary)
    parser.add_argument("--no-overlays", dest="overlays", action="store_false", help="labels only")
    parser.add_argument("--overlay-video", action="store_true", help="a video's overlays as an MP4")
    parser.add_argument("--expert", metavar="NAME", help="use this expert for every frame")
    summary = "auto uses OpenVINO on a CPU, if installed and faster including the conversion"
    runtimes, servers = ("auto", "torch", "openvino"), ("acdc", "dark-zurich")
    parser.add_argument("--runtime", choices=runtimes, default="auto", help=summary)
    parser.add_argument("--submission", choices=servers, help="also write a submission archive")


def _add_select_options(parser: ArgumentParser) -> None:
    _add_model_options(parser, "gets a new round if it exists (default: under selections/)")
    _add_path(parser, "images", "a video, or a directory of images and videos", "IMAGES")
    parser.add_argument("--count", type=_parse_count, default=10, metavar="N", help="default: 10")


def _add_export_options(parser: ArgumentParser) -> None:
    _add_model_options(parser, "a directory or an .onnx file (default: beside the model)")
    summary = "default: the model's width, at 16:9"
    parser.add_argument("--size", type=_parse_size, metavar="WxH", help=summary)
    _add_path(parser, "--images", "verify on these images, and use their size", "IMAGES")
    graphs = parser.add_mutually_exclusive_group()
    summary = "export one expert, with constant weights and a batch axis"
    graphs.add_argument("--expert", metavar="NAME", help=summary)
    summary = "add an output for the selected expert, and an input that overrides the selection"
    graphs.add_argument("--routing", action="store_true", help=summary)


def _add_sort_options(parser: ArgumentParser) -> None:
    _add_path(parser, "directory", "the input directory; not modified")
    _add_path(parser, "--out", "default: under sorted/")
    parser.add_argument("--groups", type=_parse_count, help="the group count (default: estimated)")
    _add_path(parser, "--weights", "timm ResNet-18 weights (default: download)", "FILE")


def _add_model_options(parser: ArgumentParser, output_summary: str) -> None:
    summary = "a run directory, a weights file, a URI or hf-hub:owner/name"
    parser.add_argument("model", metavar="MODEL", help=summary)
    _add_path(parser, "--out", output_summary)
    _add_overrides(parser, "set device, precision, image_width, classes or model")


def _add_path(parser: ArgumentParser, name: str, summary: str, metavar: str = "DIR") -> None:
    parser.add_argument(name, type=_parse_path, metavar=metavar, help=summary)


def _add_overrides(parser: ArgumentParser, summary: str) -> None:
    summary += "; may be repeated"
    parser.add_argument(
        "--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE", help=summary
    )


def _parse_path(text: str) -> Path:
    try:
        return resolve_location(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from error


def _parse_path_or_pipe(text: str) -> Path:
    # The /dev/fd/63 of a process substitution resolves to a path that does not exist.
    return Path(text) if text == "-" or Path(text).is_fifo() else _parse_path(text)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, not '{text}'")
    return int(text)


def _parse_size(text: str) -> tuple[int, int]:
    dimensions = [int(token) for token in re.split("[xX×]", text) if token.isdecimal()]
    if len(dimensions) != 2 or not all(32 <= size <= 8000 for size in dimensions):
        raise ArgumentTypeError(f"expected WxH, each from 32 to 8000, not '{text}'")
    return dimensions[0], dimensions[1]
