"""Decoding of video files to frames as a player displays them."""

import struct
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.filter import Graph
from av.stream import Disposition
from PIL import Image

from ...core.errors import InputError
from .decoding import MAX_PIXELS

STANDARD_INPUT = Path("-")
VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2t", ".m2ts", ".m4v", ".mkv"),
    *(".mjpeg", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ts", ".webm", ".wmv"),
)
# Without a whitelist, a playlist renamed to .mp4 could make FFmpeg open other files or URLs.
_CONTAINERS = (
    "asf,avi,flv,h264,hevc,jpeg_pipe,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,mxf,nut,yuv4mpegpipe"
)
# These containers can be concatenated, which makes their timestamps repeat.
_BYTE_SEEKABLE_CONTAINERS = "mpeg", "mpegts"
# FFmpeg skips recordings in a concatenation of these containers, and reports no error.
_SINGLE_RECORDING_CONTAINERS = "asf", "flv", "matroska", "mov"
_SIGNATURE_BYTES = 12
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_HDR_TRANSFERS = 16, 18  # PQ and HLG, as numbered by ITU-T H.273
_MAX_MISSING_FRAMES = 2.5
_SEEK_MARGINS = 0, 2, 15  # seconds
_DECODE_ERRORS = av.FFmpegError, OSError, ValueError

_filter_lock = threading.Lock()


class VideoPosition(NamedTuple):
    """The location of one frame in a video, for `read_frame`."""

    number: int
    """The 1-based frame number in display order."""
    timestamp: int | None
    """The timestamp in the stream's time base; `None` if it cannot locate the frame."""
    keyframe_offset: int | None
    """The byte offset of a preceding keyframe, if the container can seek to it."""
    scale_options: str
    """The options of FFmpeg's `scale` filter; empty for SDR video with square pixels."""

    @property
    def cache_key(self) -> tuple[object, ...]:
        return self.number, self.timestamp, *filter(None, [self.scale_options])


@dataclass(frozen=True)
class VideoFrame:
    position: VideoPosition
    seconds: float
    """The time since the first frame."""
    decoded: av.VideoFrame

    @property
    def number(self) -> int:
        return self.position.number

    def to_image(self) -> Image.Image:
        """Convert to 8-bit SDR RGB with square pixels, rotated and mirrored for display."""
        frame = self.decoded
        if scale_options := self.position.scale_options:
            buffer_options = (
                f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
                f":colorspace={frame.colorspace}:range={frame.color_range}"
            )
            with _filter_lock:
                graph = _build_filter_graph(buffer_options, scale_options)
                graph.vpush(frame)
                pixels = graph.vpull().to_ndarray()
        else:
            pixels = frame.to_ndarray(format="rgb24")
        if matrix := frame.side_data.get("DISPLAYMATRIX"):
            # A stored pixel (x, y) is displayed at (a·x + c·y, b·x + d·y).
            (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
            if abs(b) > abs(a):
                pixels, a, d = pixels.swapaxes(0, 1), c, b
            pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
        return Image.fromarray(np.ascontiguousarray(pixels))


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def is_pipe(path: Path) -> bool:
    """Return whether `path` is standard input or a FIFO, which can be opened and read only once."""
    return path == STANDARD_INPUT or path.is_fifo()


def read_frame_rate(path: Path) -> float:
    with _open_video(path) as (_, stream):
        return _get_frame_rate(stream)


def read_duration(path: Path) -> float:
    """Return the duration in seconds, or 0 if the container does not declare one."""
    with _open_video(path) as (container, _):
        return (container.duration or 0) / av.time_base


def find_unused_streams(paths: Iterable[Path]) -> dict[str, list[str]]:
    """List the video streams of `paths` that are not decoded, in the form of `skipped_files`."""
    names = []
    for path in paths:
        # `read_video` reports an invalid file later.
        with suppress(InputError), _open_video(path) as (container, _):
            unused_streams = _list_video_streams(container)[1:]
            names += [f"{path.name} stream {stream.index}" for stream in unused_streams]
    return {"an additional video stream": names} if names else {}


def read_video(path: Path) -> Iterator[VideoFrame]:
    """Yield every frame. For a damaged file, raise `InputError` after the last valid frame."""
    number, seconds, previous_time, keyframe_offset, is_seekable = 0, 0.0, None, None, True
    # The decoder delays its output, so the offset of a keyframe is queued until its frame arrives.
    pending_offsets: dict[int | None, deque[int]] = defaultdict(deque)
    with _open_video(path) as (container, stream):
        interval, end_time, format_name = 1 / _get_frame_rate(stream), 0.0, container.format.name
        if format_name.startswith(_SINGLE_RECORDING_CONTAINERS) and not is_pipe(path):
            _validate_single_recording(path)
        try:
            for packet in container.demux():
                if packet.is_corrupt and format_name != "mpegts":
                    raise ValueError("the file ends inside a frame")
                if packet.time_base and (timestamp := packet.pts or packet.dts):
                    packet_end = (timestamp + (packet.duration or 0)) * packet.time_base
                    end_time = max(end_time, float(packet_end))
                if packet.stream is not stream:
                    continue
                has_offset = packet.pos is not None and format_name in _BYTE_SEEKABLE_CONTAINERS
                if packet.is_keyframe and has_offset:
                    pending_offsets[packet.pts].append(packet.pos)
                for frame in packet.decode():
                    if frame.is_corrupt:
                        raise ValueError("a frame is incomplete")
                    if pending_offsets.get(frame.pts):
                        keyframe_offset = pending_offsets[frame.pts].popleft()
                    if number:
                        # Timestamps restart where recordings are joined; raw streams have none.
                        has_times = None not in (previous_time, frame.time)
                        is_later = has_times and frame.time > previous_time
                        seconds += frame.time - previous_time if is_later else interval
                        is_seekable &= is_later or format_name in _BYTE_SEEKABLE_CONTAINERS
                    number, previous_time = number + 1, frame.time
                    scale_options = _get_scale_options(stream, frame)
                    timestamp = frame.pts if is_seekable else None
                    position = VideoPosition(number, timestamp, keyframe_offset, scale_options)
                    yield VideoFrame(position, seconds, frame)
            if not number:
                raise ValueError("the stream has no frames")
            if not is_pipe(path):
                _validate_length(path, container, stream, end_time + _MAX_MISSING_FRAMES * interval)
        except _DECODE_ERRORS as error:
            cause = _describe_error(error)
            raise InputError(f"{path}: damaged after frame {number} ({cause})") from error


def read_frame(path: Path, position: VideoPosition) -> Image.Image:
    """Decode the frame at `position`: by seeking if possible, otherwise sequentially."""
    if (timestamp := position.timestamp) is not None:
        with _open_video(path) as (container, stream):
            # Without a keyframe index, a time seek can overshoot, so retry from earlier times.
            offsets = [timestamp - int(margin / stream.time_base) for margin in _SEEK_MARGINS]
            if is_byte_offset := container.format.name in _BYTE_SEEKABLE_CONTAINERS:
                offsets = [] if position.keyframe_offset is None else [position.keyframe_offset]
            for offset in offsets:
                with suppress(av.FFmpegError):
                    container.seek(offset, stream=stream, unsupported_byte_offset=is_byte_offset)
                    frames = container.decode(stream)
                    frame = next((frame for frame in frames if (frame.pts or 0) >= timestamp), None)
                    if frame and frame.pts == timestamp and not frame.is_corrupt:
                        return VideoFrame(position, 0, frame).to_image()
    return next(frame for frame in read_video(path) if frame.number == position.number).to_image()


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its main video stream. Convert decode errors to `InputError`."""
    url = "fd:" if path == STANDARD_INPUT else f"file:{path}"
    try:
        with av.open(url, options={"format_whitelist": _CONTAINERS}) as container:
            if not (streams := _list_video_streams(container)):
                raise ValueError("no video stream")
            if (codec := streams[0].codec_context) is None:
                raise ValueError("unknown codec")
            aspect_ratio = max(1, streams[0].sample_aspect_ratio or 1)
            if codec.width * codec.height * aspect_ratio > MAX_PIXELS:
                raise ValueError(f"exceeds the limit of {MAX_PIXELS:,} pixels")
            # Frame threading delays the output by one frame per thread.
            codec.thread_type = "SLICE" if is_pipe(path) else "AUTO"
            yield container, streams[0]
    except InputError:
        raise
    except _DECODE_ERRORS as error:
        message = "cannot be read as a video; the file may be damaged or truncated"
        raise InputError(f"{path}: {message} ({_describe_error(error)})") from error


def _list_video_streams(container: Any) -> list[Any]:
    """List the video streams without cover images, starting with the default stream."""
    streams = container.streams.video
    streams = [stream for stream in streams if Disposition.attached_pic not in stream.disposition]
    return sorted(streams, key=lambda stream: Disposition.default not in stream.disposition)


def _get_scale_options(stream: Any, frame: av.VideoFrame) -> str:
    options = []
    if (width := max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))) != frame.width:
        options.append(f"w={width}:h={frame.height}")
    if frame.color_trc in _HDR_TRANSFERS:
        options.append("out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric")
    return ":".join(options)


@lru_cache(maxsize=4)
def _build_filter_graph(buffer_options: str, scale_options: str) -> Graph:
    """Build a scaling graph. It is cached because the lookup table for HDR takes seconds."""
    graph = Graph()
    filters = ("buffer", buffer_options), ("scale", scale_options), ("format", "rgb24")
    graph.link_nodes(*(graph.add(*spec) for spec in filters), graph.add("buffersink")).configure()
    return graph


def _validate_single_recording(path: Path) -> None:
    """Raise `InputError` if the container signature at the start of `path` occurs again."""
    with path.open("rb") as file:
        signature, buffer = file.read(_SIGNATURE_BYTES), b""
        while chunk := file.read(2**22):
            if signature in (buffer := buffer[-_SIGNATURE_BYTES:] + chunk):
                raise InputError(
                    f"{path}: is a concatenation of several files, which this container format "
                    "does not support; pass their directory, or join them with `ffmpeg -f concat`"
                )


def _validate_length(path: Path, container: Any, stream: Any, end_time: float) -> None:
    """Raise `ValueError` for a truncated file, which FFmpeg reads as a shorter video."""
    match container.format.name.partition(",")[0]:
        case "mpegts" if all(path.stat().st_size % packet_size for packet_size in (188, 192, 204)):
            raise ValueError("the file ends inside a packet")
        case "avi":
            duration = float(stream.frames * stream.time_base)
        case "mov" | "mxf":
            duration = float((stream.duration or 0) * stream.time_base)
        case "matroska" | "flv":
            duration = (container.duration or 0) / av.time_base
        case "asf":
            duration = _read_asf_duration(path)
        case _:
            return
    if duration > end_time:
        raise ValueError(f"the file is truncated; its declared duration is {duration:.1f} s")


def _read_asf_duration(path: Path) -> float:
    """Read the duration in seconds from the ASF header. FFmpeg discards it in a truncated file."""
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(24)[16:], "little"), 2**24))
    properties = header.partition(_ASF_FILE_PROPERTIES_GUID)[2].ljust(76, b"\0")
    duration_100_ns, _, preroll_ms, flags = struct.unpack_from("<QQQI", properties, 48)
    is_broadcast = flags & 1
    return 0 if is_broadcast else duration_100_ns / 1e7 - preroll_ms / 1e3


def _get_frame_rate(stream: Any) -> float:
    return float(stream.guessed_rate or stream.average_rate or 25)


def _describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
