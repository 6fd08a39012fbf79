"""The `squall sort` command."""

from argparse import Namespace
from pathlib import Path

from ...trainers.core.errors import InputError
from ...trainers.core.outputs import OutputDirectory
from ...trainers.data.sources.domains import Split
from ...trainers.data.sources.media_files import describe_skipped_files, find_media_files
from ..report.tables import Cell, Table
from ..report.terminal import print_table
from ..sort.clustering import cluster_styles
from ..sort.outputs import CONFIG_FILENAME, write_groups
from ..sort.style_features import StyleEncoder, extract_style_features


def main(options: Namespace) -> None:
    if (input_directory := options.directory).is_file():
        raise InputError(f"{input_directory}: expected a directory, but this is a file")
    output = OutputDirectory(options.out or Path("sorted", input_directory.name).resolve())
    output.validate_writable(CONFIG_FILENAME)
    media = find_media_files(Split(images=input_directory), allow_videos=True)
    for warning in describe_skipped_files(media.skipped_files):
        print(warning)
    features = extract_style_features(media, StyleEncoder(options.weights))
    groups = {
        f"group-{group_index}": [features.names[index] for index in members]
        for group_index, members in enumerate(cluster_styles(features.styles, options.groups), 1)
    }
    write_groups(output, media, groups)
    rows: list[list[Cell]] = [[name, len(files), f"{name}.jpg"] for name, files in groups.items()]
    print_table(Table(f"Groups in {output.path}", ["group", "files", "contact sheet"], rows))
    print(f"\nConfig template: {output.path / CONFIG_FILENAME}")
    if features.errors:
        header = "these files could not be read and are in no group:"
        raise InputError("\n".join([header, *features.errors]))
