"""Writers of small video files."""

import av
import numpy as np

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.synthetic.scenes import draw_scene

CODECS = {
    ".avi": "mjpeg",
    ".flv": "flv",
    ".mpg": "mpeg2video",
    ".mxf": "mpeg2video",
    ".webm": "libvpx",
    ".wmv": "wmv2",
}


def make_driving_frames(positions, width=64):
    """Return one frame per camera position. A repeated position gives an identical frame."""
    panorama = np.hstack([draw_scene(make_rng(seed), width)[0] for seed in range(4)])
    height = len(panorama) // 2 * 2
    return [np.roll(panorama, -5 * position, 1)[:height, :width] for position in positions]


def write_video(path, frames, rate=25, codec_attributes=None, **rotation):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(CODECS.get(path.suffix, "libx264"), rate)
        codec = stream.codec_context
        codec.height, codec.width = frames[0].shape[:2]
        codec.pix_fmt = "yuvj420p" if path.suffix == ".avi" else "yuv420p"
        for name, value in (codec_attributes or {}).items():
            setattr(codec, name, value)
        if rotation:
            stream.set_display_rotation(**rotation)
        for pixels in frames:
            pixel_format = "rgb24" if pixels.dtype == np.uint8 else "rgb48le"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
