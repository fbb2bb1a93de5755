"""Opens the very file that a process has mapped, even in a container, or after it was deleted or rebuilt."""

from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from hpctune.sampling.binary.elf import BadElfError, ElfFile, OpenFile
from hpctune.sampling.binary.module import FileOrigin, Module
from hpctune.sampling.machine import Machine
from hpctune.sampling.memory import Mapping, read_mappings, read_memory

_COMPARED_BYTES = 4096


class Modules:
    """Processes that map the same file share one Module, which lives as long as one of them does."""

    def __init__(self, machine: Machine, cache_dir: Path | None = None) -> None:
        self.machine, self._cache_dir = machine, cache_dir
        self._open: WeakValueDictionary[tuple[int, ...], Module] = WeakValueDictionary()

    def load(self, pid: int, mapping: Mapping) -> tuple[Module, int] | None:
        """The module behind a mapping of code, and how far the loader moved it."""
        with suppress(BadElfError):
            if mapping.inode or mapping.path == "[vdso]":
                origin = FileOrigin(mapping.file_name, _path(mapping), (f"/proc/{pid}/root", ""))
                module = self._from_file(pid, mapping, origin) or self._from_memory(pid, mapping, origin)
                return module, module.elf.load_bias(*mapping[:3])
        return None

    def _from_file(self, pid: int, mapping: Mapping, origin: FileOrigin) -> Module | None:
        file = _open_mapped_file(pid, mapping) if mapping.inode else None
        if file is None:
            return None
        key = (file.status.st_dev, file.status.st_ino, file.status.st_size, file.status.st_mtime_ns)
        module = self._open.get(key) or Module(ElfFile(file.read_some), self.machine, origin, self._cache_dir)
        self._open[key] = module
        return module

    def _from_memory(self, pid: int, mapping: Mapping, origin: FileOrigin) -> Module:
        parts = [
            part for part in read_mappings(pid) if (part.inode, _path(part)) == (mapping.inode, origin.path)
        ]

        def read_some(offset: int, size: int) -> bytes:
            for part in reversed(parts):  # of two that share a page, the later holds the relocated data
                if 0 <= offset - part.offset < part.end - part.start:
                    address = part.start + offset - part.offset
                    return read_memory(pid, address, min(size, parts[-1].end - address))
            return b""

        elf = ElfFile(read_some)
        if mapping.inode:  # a file's section table is not loaded, and other data may lie at its offset
            elf.sections, elf.named_sections = [], {}
        return Module(elf, self.machine, origin._replace(memory_bias=elf.load_bias(*mapping[:3])))


def _path(mapping: Mapping) -> str:
    return mapping.path.removesuffix(" (deleted)")


def _open_mapped_file(pid: int, mapping: Mapping) -> OpenFile | None:
    by_name = (f"/proc/{pid}/root{mapping.path}", mapping.path)
    by_mapping = (f"/proc/{pid}/exe", f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}")
    for path in by_name + by_mapping:
        with suppress(OSError):
            file = OpenFile(path)
            if file.status.st_ino == mapping.inode or _holds_mapped_image(file, pid, mapping):
                return file
    return None


def _holds_mapped_image(file: OpenFile, pid: int, mapping: Mapping) -> bool:
    """Overlay file systems may give the mapping and the file different inode numbers. The first page
    has the sizes of all segments and the build id."""
    heads = (part for part in read_mappings(pid) if part.inode == mapping.inode and part.offset == 0)
    head = next((part for part in heads if part.path == _path(mapping)), None)  # not one that was replaced
    first_page = file.read_some(0, _COMPARED_BYTES)
    return bool(head and first_page and read_memory(pid, head.start, len(first_page)) == first_page)
