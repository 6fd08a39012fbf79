import shutil
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from squall.trainers.data.sources.decoding import scale_to_width
from squall.trainers.data.sources.video import read_video
from support import make_tiny_config
from videos import make_driving_frames, write_video

CONTAINERS = [".mp4", ".mkv", ".avi", ".ts", ".mts", ".wmv", ".flv", ".mxf", ".mpg"]
PQ, HLG = 16, 18


def open_frames(location, **keys):
    targets = [{"name": "t", "images": str(location), **keys}]
    return open_data(make_tiny_config(source={"scenes": 1}, targets=targets))[0].targets["t"]


def read_first_frame(path):
    return np.asarray(next(read_video(path)).to_image())


@pytest.mark.parametrize("suffix", CONTAINERS)
def test_sampled_frames_are_decoded_identically_by_seeking(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", make_driving_frames(range(40)))
    frames = open_frames(path, frames_per_second=5)
    assert [entry.video_position.number for entry in frames.entries] == list(range(1, 41, 5))
    cached = [frames[index].image.copy() for index in range(len(frames))]
    shutil.rmtree(frames.cache.directory)
    assert all((frames[index].image == image).all() for index, image in enumerate(cached))


@pytest.mark.parametrize("suffix", [".ts", ".mpg"])
def test_concatenated_video_gives_the_same_frames_at_another_width(tmp_path, suffix):
    path = tmp_path / f"joined{suffix}"
    segments = (make_driving_frames(range(start, start + 16)) for start in (0, 16, 32))
    attributes = {"gop_size": 6, "max_b_frames": 2}
    contents = [write_video(path, segment, 25, attributes).read_bytes() for segment in segments]
    path.write_bytes(b"".join(contents))
    frames = open_frames(path, frames_per_second=25)
    assert len(frames) >= 48
    resized = replace(frames, width=32)
    for index in range(len(frames)):
        expected = scale_to_width(Image.fromarray(frames[index].image), 32)
        assert np.array_equal(resized[index].image, expected), index


@pytest.mark.parametrize("suffix", [".mkv", ".webm", ".mp4", ".mov", ".flv", ".wmv"])
def test_concatenation_that_ffmpeg_reads_incompletely_is_rejected(tmp_path, suffix):
    path = tmp_path / f"joined{suffix}"
    segments = (make_driving_frames(range(frame_count)) for frame_count in (3, 5))
    path.write_bytes(b"".join([write_video(path, segment).read_bytes() for segment in segments]))
    with pytest.raises(InputError, match=f"joined{suffix}: is a concatenation"):
        open_frames(path)


@pytest.mark.parametrize("contrast", [1, 0.15])
def test_static_frames_are_dropped(tmp_path, contrast):
    rng = np.random.default_rng(0)
    images = [
        (contrast * image + rng.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)
        for image in make_driving_frames([0, 1, 2, *[3] * 10, 4, 5], 256)
    ]
    frames = open_frames(write_video(tmp_path / "a.mp4", images, rate=2))
    assert [entry.video_position.number for entry in frames.entries] == [1, 2, 3, 4, 14, 15]
    assert "excluding 9 static frames" in frames.format_notes[0]


def test_videos_among_images_and_behind_links_are_read(tmp_path):
    video = write_video(tmp_path / "store/a.mp4", make_driving_frames(range(4)), rate=2)
    blob = video.rename(video.with_name("0f3a"))
    (tmp_path / "night/day 2").mkdir(parents=True)
    (tmp_path / "night/day 2/A.MP4").symlink_to(blob)
    Image.fromarray(make_driving_frames([9])[0]).save(tmp_path / "night/still.jpg")
    assert len(open_frames(tmp_path / "night")) == 5
    assert len(open_frames(tmp_path / "night/day 2/A.MP4")) == 4


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, mirrored):
    stored, displayed = (
        read_first_frame(write_video(tmp_path / "a.mp4", make_driving_frames([0]), **rotation))
        for rotation in ({}, {"degrees": degrees, "hflip": mirrored})
    )
    assert np.array_equal(displayed, np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1])


@pytest.mark.parametrize(("suffix", "degrees"), [(".mp4", 90), (".mkv", 0), (".ts", 0)])
def test_non_square_pixels_are_resampled(tmp_path, suffix, degrees):
    image = make_driving_frames([0], 128)[0]
    stored = np.asarray(Image.fromarray(image).resize((96, len(image))))
    attributes = {"sample_aspect_ratio": Fraction(4, 3), "options": {"crf": "1"}}
    path = write_video(tmp_path / f"a{suffix}", [stored] * 3, 25, attributes, degrees=degrees)
    expected, displayed = np.rot90(image, degrees // 90), read_first_frame(path)
    assert displayed.shape == expected.shape
    assert np.abs(displayed.astype(int) - expected).mean() < 8


def encode_hdr(image, transfer):
    """Encode an SDR `image` as BT.2100 signal values, with SDR white at 203 cd/m² (BT.2408)."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = 203 * (image / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        luminance = (nits @ [0.2627, 0.678, 0.0593])[..., None].clip(1e-6) / 1000
        scene = nits / 1000 * luminance ** (-1 / 6)
        highlights = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene < 1 / 12, np.sqrt(3 * scene), highlights)
    return (signal * 65535).astype(np.uint16)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_is_converted_to_sdr(tmp_path, transfer):
    image = make_driving_frames([0], 128)[0]
    attributes = {"pix_fmt": "yuv444p10le", "color_trc": transfer, "color_primaries": 9}
    attributes |= {"options": {"crf": "1"}}
    path = write_video(tmp_path / "a.mp4", [encode_hdr(image, transfer)], 25, attributes)
    assert np.abs(read_first_frame(path).astype(int) - image).mean() < 3


def test_default_stream_is_read_and_additional_stream_is_reported(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("mjpeg", 2) for _ in range(2)]
        for stream in streams:
            stream.codec_context.pix_fmt = "yuvj420p"
        streams[1].disposition = av.stream.Disposition.default
        for stream, grey in zip(streams, (50, 200), strict=True):
            frame = av.VideoFrame.from_ndarray(np.full((480, 640, 3), grey, np.uint8))
            container.mux(stream.encode(frame) + stream.encode())
    for location in (tmp_path, tmp_path / "a.mkv"):
        frames = open_frames(location)
        assert frames[0].image.mean() == pytest.approx(200, abs=2)
        assert frames.skipped_files == {"an additional video stream": ["a.mkv stream 0"]}


@pytest.mark.parametrize("suffix", CONTAINERS)
@pytest.mark.parametrize("percent", [55, 67])
def test_truncated_video_is_reported(tmp_path, suffix, percent):
    path = write_video(tmp_path / f"a{suffix}", make_driving_frames(range(120)))
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * percent // 100 | 1])
    with pytest.raises(InputError, match=f"a{suffix}: damaged after frame"):
        list(read_video(path))
