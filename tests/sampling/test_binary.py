"""The ELF and CFI readers agree with pyelftools, for both processors, and survive damaged files."""

import io
import os
import random
import struct
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile
from hypothesis import given
from hypothesis import strategies as st

from hpctune.sampling.binary.elf import BadElfError, ElfFile
from hpctune.sampling.binary.expression import evaluate
from hpctune.sampling.binary.module import FileOrigin, Module
from hpctune.sampling.binary.names import source_name
from hpctune.sampling.binary.rules import UNDEFINED
from hpctune.sampling.binary.symbols import Extent, SymbolTable
from hpctune.sampling.machine import AARCH64, this_machine
from hpctune.sampling.memory import read_mappings, read_memory
from hpctune.sampling.modules import Modules
from tests.support.sampled import HeldJob, build

ARM_GCC = "aarch64-linux-gnu-gcc"


def module_of(data, machine=None):
    elf = ElfFile(lambda offset, size: data[offset : offset + size])
    return Module(elf, machine or this_machine(), FileOrigin("program"))


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        pytest.param("gcc", [], marks=pytest.mark.needs("gcc")),
        pytest.param("gcc", ["-static"], marks=pytest.mark.needs("gcc")),
        pytest.param(ARM_GCC, [], marks=pytest.mark.needs(ARM_GCC)),
    ],
)
def test_rules_and_functions_agree_with_pyelftools(compiler, flags):
    data = build("shapes.c", *flags, compiler=compiler).read_bytes()
    module, reference = module_of(data, AARCH64 if compiler == ARM_GCC else None), ELFFile(io.BytesIO(data))
    symbols = {}
    for symbol in reference.get_section_by_name(".symtab").iter_symbols():
        if symbol["st_info"]["type"] in ("STT_FUNC", "STT_LOOS"):
            symbols.setdefault(symbol["st_value"], set()).add(source_name(symbol.name))
    entries = [entry for entry in reference.get_dwarf_info().EH_CFI_entries() if isinstance(entry, FDE)]

    for entry in entries:
        start = entry["initial_location"]
        if start in symbols:
            assert module.describe(start)[0].name in symbols[start]
        rows = {row["pc"]: row for row in entry.get_decoded().table}
        for address, row in reversed(rows.items()):
            if address < start + entry["address_range"] and symbols.get(start) != {"hand_written"}:
                assert_same_rule(module.describe(address)[1], row)
    assert len(entries) > 10


def assert_same_rule(rule, row):
    if row["cfa"].expr:
        assert rule.cfa_code == bytes(row["cfa"].expr)
    else:
        assert (rule.cfa_register, rule.cfa_offset) == (row["cfa"].reg, row["cfa"].offset)
    registers = {number: place for number, place in row.items() if isinstance(number, int) and number <= 32}
    slots = {number: place.arg for number, place in registers.items() if place.type == "OFFSET"}
    assert {number: place for number, place in rule.saved.items() if isinstance(place, int)} == slots
    undefined = {number for number, place in registers.items() if place.type == "UNDEFINED"}
    assert {number for number, place in rule.saved.items() if place is UNDEFINED} == undefined


@pytest.mark.needs("gcc")
@pytest.mark.parametrize("is_stripped", [False, True])
def test_a_cold_part_has_no_entry(is_stripped, tmp_path):
    program = build("cold.c", "-freorder-blocks-and-partition")
    symbols = ELFFile(io.BytesIO(program.read_bytes())).get_section_by_name(".symtab")
    hot, cold = (symbols.get_symbol_by_name(name)[0]["st_value"] for name in ("checked", "checked.cold"))
    subprocess.run(["objcopy", *["-S"] * is_stripped, program, tmp_path / "copy"], check=True)

    module = module_of((tmp_path / "copy").read_bytes())

    assert [module.describe(address)[0].entry for address in (hot, cold)] == [hot, 0]
    assert (module.describe(cold)[0].name == "checked") != is_stripped


@pytest.mark.needs("gcc")
def test_a_symbol_is_found_in_a_running_process():
    with HeldJob([build("steps.c")]) as job:
        job.release()
        step = int(job.hear().split()[1], 16)
        program = os.readlink(f"/proc/{job.pid}/exe")
        code = next(part for part in read_mappings(job.pid, only_code=True) if part.path == program)
        module, bias = Modules().load(job.pid, code)

        found = module.addresses_of("step", "tep", "signals")
        assert (found["step"] + bias, "tep" in found) == (step, False)
        job.ask("trap")
        assert read_memory(job.pid, found["signals"] + bias, 4) == b"\1\0\0\0"
        assert read_memory(job.pid, 0, 8) == b""


@pytest.mark.needs("gcc")
@pytest.mark.parametrize(
    "flags", [[], ["-g", "-gz", "-fno-asynchronous-unwind-tables", "-Wl,--no-eh-frame-hdr"]]
)
def test_damaged_files_cost_names_and_rules_but_never_raise(flags):
    whole, chance = build("shapes.c", *flags).read_bytes(), random.Random(0)
    sections = module_of(whole).elf.named_sections
    read = [".symtab", ".strtab", ".eh_frame", ".eh_frame_hdr", ".debug_frame", ".note.gnu.build-id"]
    spans = [(0, 800), (len(whole) - 2500, 2500), *(sections[name][3:5] for name in read if name in sections)]
    addresses = range(sections[".text"].address, sections[".text"].address + sections[".text"].size, 61)
    named = 0

    for _ in range(int(os.environ.get("FUZZ_ROUNDS", "200"))):
        data, (start, size) = bytearray(whole), chance.choice(spans)
        for _ in range(chance.choice([1, 4, 40])):
            at, width = start + chance.randrange(size), chance.choice([1, 1, 4, 8])
            data[at : at + width] = chance.choice([bytes(width), b"\xff" * width, chance.randbytes(width)])
        try:
            module = module_of(bytes(data[: chance.choice([len(data)] * 9 + [chance.randrange(len(data))])]))
        except BadElfError:
            continue
        named += "leaf" in [module.describe(address)[0].name for address in addresses]
        assert module.build_id
        assert module.addresses_of("no_such_symbol") == {}

    assert named > 50


def test_expressions_of_a_plt_stub_and_a_signal_frame():
    plt = bytes.fromhex("7708 8000 3f 1a 3b 2a 33 24 22")  # rsp + 8 + ((rip & 15) >= 11) * 8

    assert evaluate(plt, [], {7: 1000, 16: 0x106}.get, None) == 1008
    assert evaluate(plt, [], {7: 1000, 16: 0x10B}.get, None) == 1016
    assert evaluate(bytes.fromhex("77a001 06"), [], {7: 1000}.get, {1160: 5}.get) == 5
    assert evaluate(bytes.fromhex("38 1c 0de0ffffff 1a 2310"), [1000], None, None) == 1008


@given(st.lists(st.sampled_from(bytes.fromhex("06 08 0f 10 11 12 13 1c 1e 23 24 25 31 4f 77 92 ff"))))
def test_any_expression_gives_a_word_or_is_refused(code):
    with suppress(BadElfError):
        assert 0 <= evaluate(bytes(code), [1], lambda _: 2**64 - 1, lambda _: 7) < 2**64


@given(st.dictionaries(st.integers(0, 30), st.integers(1, 10)), st.integers(0, 320))
def test_a_symbol_table_finds_the_function_that_holds_an_address(sizes, address):
    function, label = 0x12, 0x10
    rows = [(slot, function, 1, 10 * slot, size) for slot, size in sizes.items()]
    rows += [(99, label, 1, 10 * slot + 1, 0) for slot in sizes]
    table = b"".join(struct.pack("<IBxHQQ", *row) for row in rows) + b"cut"
    elf = SimpleNamespace(read_some=lambda *_: table, text="f{}".format)

    found = SymbolTable(elf, Extent(0, len(table)), Extent(0, 0)).function_at(address)

    slot, offset = divmod(address, 10)
    assert found == ((10 * slot, f"f{slot}") if offset < sizes.get(slot, 0) else None)
