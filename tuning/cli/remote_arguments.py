"""URIs in the arguments of a command. The command itself receives paths in the cache."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...trainers.core.fetch import fetch_input, is_not_weights
from ...trainers.core.outputs import MANIFEST_FILE
from ...trainers.core.uris import format_location, get_remote_path, parse_uri, relocate_path
from ..storage.working_copy import open_working_copy

# These commands download their inputs selectively, and lease `--out` themselves.
_SELF_MANAGED_COMMANDS = "pretrain", "report", "sweep", "train"
_RUN_FILES = "run.json", "config.yaml", "unadapted.safetensors"


@contextmanager
def open_remote_arguments(options: Namespace) -> Iterator[None]:
    """Download the remote inputs in `options`, and upload a remote `--out` on exit."""
    if options.command in _SELF_MANAGED_COMMANDS:
        yield
        return
    options.out = output = options.out and relocate_path(options.out, "outputs")
    for name, value in vars(options).items():
        if isinstance(value, Path):
            fetch_input(value)
        elif name in ("model", "before") and value and (remote := parse_uri(value)):
            setattr(options, name, str(model := remote.get_cache_path("inputs")))
            fetch_input(model, recursive=False)
            if options.command == "eval" and model.is_file():
                fetch_input(model.parent, lambda file: file.name in _RUN_FILES, recursive=False)
    if not (output and get_remote_path(output)):
        yield
        return
    directory, select = output, is_not_weights
    if options.command == "export" and output.suffix == ".onnx":
        file_names = MANIFEST_FILE, output.name
        directory, select = output.parent, lambda path: path.name.startswith(file_names)
    with open_working_copy(directory, select):
        yield
    print(f"Uploaded to {format_location(output)}")
