"""Opens the very file that a process has mapped, even in a container, or after it was deleted or rebuilt."""

import os
from contextlib import suppress
from functools import cached_property
from weakref import WeakValueDictionary

from hpctune.sampling.binary.elf import LOAD, BadElfError, ElfFile, OpenFile
from hpctune.sampling.binary.module import FileOrigin, Module
from hpctune.sampling.machine import Machine, this_machine
from hpctune.sampling.memory import Mapping, is_memory_refused, live_id, read_mappings, read_memory

_COMPARED_BYTES = 4096
_KEPT_MODULES = 48  # Each holds a descriptor or two.

_FileKey = tuple[tuple[int, ...], str]  # a file's identity, and the name that it is mapped under


class Modules:
    """Processes that map the same file share one Module. The latest stay loaded for the next process."""

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or this_machine()
        self._open: WeakValueDictionary[_FileKey, Module] = WeakValueDictionary()
        self._kept: dict[_FileKey, Module] = {}  # the one used last comes last

    def load(self, pid: int, mapping: Mapping) -> tuple[Module, int] | None:
        """The module behind a mapping of code, and how far the loader moved it."""
        with suppress(BadElfError):
            if mapping.path == "[vdso]":
                module = self._vdso
            elif mapping.inode:
                pid = live_id(pid)
                module = self._from_file(pid, mapping) or self._from_memory(pid, mapping)
            else:
                return None
            return module, module.elf.load_bias(*mapping[:3])
        return None

    def load_moved_code(self, pid: int, mapping: Mapping) -> tuple[Module, int] | None:
        """A program may copy its code to huge pages, in place. Its file's head then lies just before."""
        before = [part for part in read_mappings(pid) if part.end <= mapping.start][-4:]
        head = next((part for part in reversed(before) if part.inode and part.offset == 0), None)
        if head is None:
            return None
        with suppress(BadElfError):
            if module := self._from_file(live_id(pid), head):
                loaded = [segment for segment in module.elf.segments if segment.type == LOAD]
                bias = head.start - min((segment.address for segment in loaded), default=0)
                if any(0 <= mapping.start - bias - segment.address < segment.size for segment in loaded):
                    return module, bias
        return None

    def release(self) -> None:
        """Closes the files that no sampler uses."""
        self._kept.clear()

    @cached_property
    def _vdso(self) -> Module:
        """Every process has the same, and only our own memory is sure to be readable."""
        for own in read_mappings(os.getpid(), named=b"[vdso]"):
            with suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
                image = os.pread(memory.fileno(), own.end - own.start, own.start)
                elf = ElfFile(lambda offset, size, image=image: image[offset : offset + size])  # type: ignore[misc]
                return Module(elf, self.machine, FileOrigin(own.path))
        raise BadElfError("no vDSO")

    def _from_file(self, pid: int, mapping: Mapping) -> Module | None:
        file = _open_mapped_file(pid, mapping)
        if file is None:
            return None
        key = file.identity, mapping.file_name
        module = self._open.get(key)
        if module is None:
            elf = ElfFile(file.read_some, file)
            module = self._open[key] = Module(elf, self.machine, _origin(pid, mapping))
        self._kept[key] = self._kept.pop(key, module)
        if len(self._kept) > _KEPT_MODULES:
            del self._kept[next(iter(self._kept))]
        return module

    def _from_memory(self, pid: int, mapping: Mapping) -> Module:
        origin = _origin(pid, mapping)
        parts = [
            part for part in read_mappings(pid) if (part.inode, _path(part)) == (mapping.inode, origin.path)
        ]

        def read_some(offset: int, size: int) -> bytes:
            for part in reversed(parts):  # Of two that share a page, the later holds the relocated data.
                if 0 <= offset - part.offset < part.end - part.start:
                    address = part.start + offset - part.offset
                    return read_memory(pid, address, min(size, parts[-1].end - address))
            return b""

        elf = ElfFile(read_some)
        elf.sections, elf.named_sections = [], {}  # Their table is not loaded, and other data may lie there.
        return Module(elf, self.machine, origin._replace(memory_bias=elf.load_bias(*mapping[:3])))


def _origin(pid: int, mapping: Mapping) -> FileOrigin:
    return FileOrigin(mapping.file_name, _path(mapping), (f"/proc/{pid}/root", ""))


def _path(mapping: Mapping) -> str:
    return mapping.path.removesuffix(" (deleted)")


def _open_mapped_file(pid: int, mapping: Mapping) -> OpenFile | None:
    by_name = (f"/proc/{pid}/root{mapping.path}", mapping.path)
    by_mapping = (f"/proc/{pid}/exe", f"/proc/{pid}/map_files/{mapping.start:x}-{mapping.end:x}")
    for path in by_name + by_mapping:
        with suppress(OSError):
            file = OpenFile(path)
            is_same_inode = file.status.st_ino == mapping.inode
            if is_same_inode or _holds_mapped_image(file, pid, mapping, is_at_its_path=path == by_name[0]):
                return file
    return None


def _holds_mapped_image(file: OpenFile, pid: int, mapping: Mapping, is_at_its_path: bool) -> bool:
    """Overlay file systems may give the mapping and the file different inode numbers. The first page
    has the sizes of all segments and the build id."""
    heads = (part for part in read_mappings(pid) if part.inode == mapping.inode and part.offset == 0)
    head = next((part for part in heads if part.path == _path(mapping)), None)  # not one that was replaced
    if head and is_memory_refused(pid):
        return is_at_its_path
    first_page = file.read_some(0, _COMPARED_BYTES)
    return bool(head and first_page and read_memory(pid, head.start, len(first_page)) == first_page)
