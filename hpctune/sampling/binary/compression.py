"""The three ways in which a section of debug data may be compressed."""

import ctypes
import struct
import zlib

_ZLIB, _ZSTD = 1, 2
_HEADER = struct.Struct("<I4xQ8x")  # Elf64_Chdr


def decompress_section(data: bytes, most_bytes: int) -> bytes:
    """Gives no bytes if the section is damaged or too large, or needs libzstd and the node lacks it."""
    try:
        if data.startswith(b"ZLIB"):  # GNU's older form, in a section called .zdebug_*
            return zlib.decompressobj().decompress(data[12:], most_bytes)
        kind, size = _HEADER.unpack_from(data)
        if kind == _ZLIB:
            return zlib.decompressobj().decompress(data[_HEADER.size :], most_bytes)
        return _from_zstd(data[_HEADER.size :], size) if kind == _ZSTD and size <= most_bytes else b""
    except (zlib.error, struct.error, OSError):
        return b""


def _from_zstd(data: bytes, size: int) -> bytes:
    decompress = ctypes.CDLL("libzstd.so.1").ZSTD_decompress
    decompress.restype = ctypes.c_size_t
    buffer = ctypes.create_string_buffer(size)
    written = decompress(buffer, ctypes.c_size_t(size), data, ctypes.c_size_t(len(data)))
    return buffer.raw if written == size else b""
