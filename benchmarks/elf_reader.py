"""Compares hpctune's ELF and CFI reader with pyelftools, on the work that a watcher does with a library.

    python benchmarks/elf_reader.py LIBRARY...

Each reader runs in a fresh process. It opens the file, and finds the function's name and the
unwind rule at 200 addresses spread over the code. Its imports are not counted.
"""

import resource
import signal
import subprocess
import sys
import time
from bisect import bisect_right
from pathlib import Path

from elftools.elf.elffile import ELFFile

from hpctune.sampling.binary.elf import ElfFile, OpenFile
from hpctune.sampling.binary.module import FileOrigin, Module
from hpctune.sampling.machine import this_machine

ADDRESSES = 200
CPU_LIMIT_S = 20


def addresses(start, size):
    return range(start, start + size, size // ADDRESSES)


def own_reader(path):
    file = OpenFile(path)
    module = Module(ElfFile(file.read_some, file), this_machine(), FileOrigin("library"))
    text = module.elf.named_sections[".text"]
    for address in addresses(text.address, text.size):
        module.describe(address)


def pyelftools_symbols(path):
    elf = ELFFile.load_from_path(path)
    table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
    rows = sorted(
        (symbol["st_value"], number)
        for number, symbol in enumerate(table.iter_symbols())
        if symbol["st_info"]["type"] == "STT_FUNC"
    )
    text = elf.get_section_by_name(".text")
    for address in addresses(text["sh_addr"], text["sh_size"]):
        table.get_symbol(rows[bisect_right(rows, (address + 1,)) - 1][1])


def pyelftools_rules(path):
    """pyelftools cannot read one entry alone. This only parses the section, and decodes no rule."""
    ELFFile.load_from_path(path).get_dwarf_info(follow_links=False).EH_CFI_entries()


READERS = {
    "hpctune": own_reader,
    "pyelftools: names": pyelftools_symbols,
    "pyelftools: rules": pyelftools_rules,
}


def measure(reader, path):
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_S, CPU_LIMIT_S))
    before_s, before_kib = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    READERS[reader](path)
    added_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib
    print(f"{time.process_time() - before_s:.2f} s, {added_kib / 1024:.0f} MiB")


def in_a_fresh_process(reader, path):
    done = subprocess.run(
        [sys.executable, __file__, "--one", reader, path], stdout=subprocess.PIPE, text=True
    )
    if done.returncode == -signal.SIGKILL:
        return f"stopped at {CPU_LIMIT_S} s"
    done.check_returncode()
    return done.stdout.strip()


def main(paths):
    print(f"| Library | {' | '.join(READERS)} |\n|---|{'---|' * len(READERS)}")
    for path in paths:
        cells = [in_a_fresh_process(reader, path) for reader in READERS]
        print(f"| {Path(path).name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        measure(*sys.argv[2:])
    else:
        main(sys.argv[1:])
