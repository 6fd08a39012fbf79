"""`predict` on standard input and pipes."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import av
import pytest

from squall.tuning.predict.streaming import iterate_bursts
from support import ROOT, call_cli
from videos import make_driving_frames, write_video

MODEL = ROOT / "tests/fixtures/format-2/finished/model.safetensors"
FRAME_COUNT = 12


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_drive(name, frame_count=FRAME_COUNT):
    return write_video(Path(name).resolve(), make_driving_frames(range(frame_count)))


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def predict_from_pipe(write_content, *options):
    """Run `predict` on the path of a process substitution, which `write_content` writes to."""
    read_descriptor, write_descriptor = os.pipe()

    def write_and_close():
        with os.fdopen(write_descriptor, "wb", 0) as pipe:
            write_content(pipe)

    with ThreadPoolExecutor(1) as executor, os.fdopen(read_descriptor, "rb"):
        writer = executor.submit(write_and_close)
        exit_code = call_cli("predict", MODEL, f"/dev/fd/{read_descriptor}", *options)
    writer.result()
    return exit_code


def read_labels(directory):
    return [path.read_bytes() for path in sorted(Path(directory).glob("labels/*/*.png"))]


@pytest.mark.parametrize("name", ["drive.ts", "drive.mkv", "drive.mp4", "drive.nut"])
def test_pipe_gives_the_labels_of_the_file(name):
    content = write_drive(name).read_bytes()
    assert call_cli("predict", MODEL, name, "--out", "file") == 0
    assert predict_from_pipe(lambda pipe: pipe.write(content), "--out", "pipe") == 0
    assert len(read_labels("pipe")) == FRAME_COUNT
    assert read_labels("pipe") == read_labels("file")


def test_results_are_written_while_the_pipe_is_open():
    content = write_drive("drive.mkv").read_bytes()

    def count_logged_frames():
        return sum(path.read_text().count("\n") for path in Path("out").glob("experts-*.jsonl"))

    def write_and_stall(pipe):
        pipe.write(content)
        # The decoder retains the last frames for reordering.
        wait_until(lambda: min(len(read_labels("out")), count_logged_frames()) >= FRAME_COUNT - 3)

    assert predict_from_pipe(write_and_stall, "--out", "out") == 0
    assert [path.name for path in Path("out").glob("*.jsonl")] == ["experts.jsonl"]


def test_second_stream_does_not_replace_the_first():
    for frame_count in (3, 2):
        content = write_drive("drive.mkv", frame_count).read_bytes()
        assert predict_from_pipe(lambda pipe, data=content: pipe.write(data), "--out", "out") == 0
    lines = Path("out/experts.jsonl").read_text().splitlines()
    frames = [json.loads(line)["frame"] for line in lines]
    assert len(set(frames)) == len(list(Path("out/labels").rglob("*.png"))) == 5


def test_pipe_without_a_video_is_an_input_error(capsys):
    assert predict_from_pipe(lambda pipe: pipe.write(b"text"), "--out", "out") == 2
    assert "-f mpegts" in capsys.readouterr().err


def test_slow_consumer_bounds_the_read_ahead():
    source = count()
    bursts = iterate_bursts(source)
    consumed_count = sum(len(next(bursts)) for _ in range(5))
    bursts.close()
    assert next(source) - consumed_count < 12


@pytest.mark.slow
def test_interrupt_ends_standard_input_and_keeps_the_overlay_video():
    command = sys.executable, "-m", "squall.tuning", "predict", MODEL, "-", "--overlay-video"
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(write_drive("drive.mkv").read_bytes())
        process.stdin.flush()
        wait_until(lambda: len(read_labels("predictions/stdin")) >= FRAME_COUNT - 3)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    with av.open("predictions/stdin/overlays/stdin.mp4") as video:
        assert len(list(video.decode(video=0))) == len(read_labels("predictions/stdin"))
