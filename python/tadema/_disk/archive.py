"""Where the records of a zip archive lie, so that they can be replaced in place."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<26xHH")  # a header ends with the lengths of the fields that follow it
_CENTRAL = struct.Struct("<28xHHH12x")
_LOCAL_CRC, _CENTRAL_CRC = 14, 16
_HAS_DESCRIPTOR, _DESCRIPTOR = 0x8, b"PK\x07\x08"  # the CRC then follows the data
_PIECE = 1 << 20


class Record(NamedTuple):
    start: int
    size: int
    checksums: tuple[int, int]  # the two places of its CRC-32


class _Window:
    """Some bytes of a file, as a file. A distributed checkpoint puts many archives in one."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._end = file, start, end

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(max(origin + offset, self._start)) - self._start

    def read(self, size: int = -1) -> bytes:
        return self._file.read(self._end - self._file.tell() if size < 0 else size)


def _unpack(file: BinaryIO, at: int, layout: struct.Struct) -> int:
    """Where a header ends, with its fields of varying length."""
    file.seek(at)
    return at + layout.size + int(sum(layout.unpack(file.read(layout.size))))


def records(file: BinaryIO, begin: int, end: int) -> dict[str, Record]:
    """Those of the archive between two bytes, by their names within its one folder."""
    with zipfile.ZipFile(_Window(file, begin, end)) as archive:
        entries, central = archive.infolist(), begin + archive.start_dir
    found = {}
    for entry in entries:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed, as TorchScript is; save its state dict instead")
        start = _unpack(file, begin + entry.header_offset, _LOCAL)
        local = begin + entry.header_offset + _LOCAL_CRC
        if entry.flag_bits & _HAS_DESCRIPTOR:
            local = file.seek(start + entry.file_size)
            local += len(_DESCRIPTOR) * (file.read(len(_DESCRIPTOR)) == _DESCRIPTOR)
        name = entry.filename.partition("/")[2]
        found[name] = Record(start, entry.file_size, (local, central + _CENTRAL_CRC))
        central = _unpack(file, central, _CENTRAL)
    return found


def renew_checksum(path: Path, record: Record) -> None:
    with path.open("r+b") as file:
        file.seek(record.start)
        crc = 0
        for done in range(0, record.size, _PIECE):
            crc = zlib.crc32(file.read(min(_PIECE, record.size - done)), crc)
        for place in record.checksums:
            file.seek(place)
            file.write(crc.to_bytes(4, "little"))
