import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from squall.trainers.core.errors import InputError
from squall.trainers.core.outputs import MANIFEST_FILE, OutputDirectory


def test_user_file_is_neither_replaced_nor_deleted(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    output = OutputDirectory(tmp_path)
    with pytest.raises(InputError, match=r"index\.html was not written by Squall"):
        output.write_file("index.html", "a report")
    with pytest.raises(InputError, match=r"index\.html"), output.stage_files() as directory:
        (directory / "a.csv").write_text("a table")
        (directory / "index.html").write_text("a report")
    output.remove_file("index.html")
    assert (tmp_path / "index.html").read_text() == "mine"
    assert {path.name for path in tmp_path.iterdir()} <= {"index.html", MANIFEST_FILE}


def test_edited_file_is_protected(tmp_path):
    output = OutputDirectory(tmp_path)
    output.write_file("labels/a.png", "predicted")
    (tmp_path / "labels/a.png").write_text("edited")
    output.register_existing_files(["labels/a.png"])
    assert not output.can_write("labels/a.png")


def test_copied_directory_keeps_its_manifest(tmp_path):
    OutputDirectory(tmp_path / "a").write_file("x", "one")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    OutputDirectory(tmp_path / "b").write_file("x", "two")
    assert (tmp_path / "b/x").read_text() == "two"


def test_interrupted_write_and_truncated_entry_keep_files_writable(tmp_path):
    output = OutputDirectory(tmp_path)
    output.write_file("x", "one")
    output.write_file("x", "three")
    (tmp_path / "x").write_text("one")
    with (tmp_path / MANIFEST_FILE).open("a") as manifest:
        manifest.write('\n["y", "3@1')
    output.write_file("y", "one")
    assert OutputDirectory(tmp_path).can_write("x")
    assert OutputDirectory(tmp_path).can_write("y")


def test_threads_can_share_an_output_directory(tmp_path):
    output = OutputDirectory(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        for text in ("one", "three"):
            list(
                pool.map(
                    lambda index, text=text: output.write_file(f"{index}", text, False), range(200)
                )
            )
    assert {(tmp_path / f"{index}").read_text() for index in range(200)} == {"three"}
