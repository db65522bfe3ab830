"""A CRC-32 of every byte of a safetensors file, kept in that file's own metadata."""

import re
import zlib
from pathlib import Path
from typing import BinaryIO

KEY = "tadema.crc32"
BLANK = "00000000"  # stands in the checksum's place while it is computed
REMEDY = "Restore it from a copy, or delete it, which only makes the fit coarser"
_FIELD = re.compile(rb'"tadema\.crc32": ?"([0-9a-f]{8})"')
_CHUNK = 1 << 20


def _compute(file: BinaryIO) -> tuple[int, bytes, bytes]:
    """The checksum's offset, the value there, and the right value."""
    length = file.read(8)
    head = length + file.read(int.from_bytes(length, "little"))
    field = _FIELD.search(head)
    if field is None:
        raise ValueError(f"it is damaged: its checksum is missing. {REMEDY}")
    crc = zlib.crc32(head[: field.start(1)] + BLANK.encode() + head[field.end(1) :])
    while chunk := file.read(_CHUNK):
        crc = zlib.crc32(chunk, crc)
    return field.start(1), field[1], b"%08x" % crc


def fill_in(path: Path) -> None:
    with path.open("r+b") as file:
        offset, _, right = _compute(file)
        file.seek(offset)
        file.write(right)


def verify(path: Path) -> None:
    with path.open("rb") as file:
        _, stored, right = _compute(file)
    if stored != right:
        raise ValueError(f"it is damaged: its contents do not match its checksum. {REMEDY}")
