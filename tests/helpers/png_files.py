"""Writers for PNG variants that Pillow cannot save."""

import struct
import zlib

import numpy as np


def write_16_bit_rgb(path, red):
    def encode_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + struct.pack(">I", zlib.crc32(chunk_type + data))
        )

    pixels = np.stack([red, np.full(red.shape, 999), red * 0], 2).astype(">u2")
    header = struct.pack(">IIBBBBB", *red.shape[::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    parts = encode_chunk(b"IHDR", header), encode_chunk(b"IDAT", rows), encode_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
