"""The unwinder on constructed stacks, for aarch64 on any machine, and on garbage."""

import os
import random
import struct

import pytest

from hpctune.sampling.address_space import AddressSpace, CodeSite
from hpctune.sampling.binary.cursor import Cursor
from hpctune.sampling.binary.elf import BadElfError
from hpctune.sampling.binary.implied import entry_rule, x86_prologue_rule
from hpctune.sampling.binary.rules import CommonEntry, FunctionRules
from hpctune.sampling.machine import AARCH64, X86_64, this_machine
from hpctune.sampling.memory import read_mappings
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Frame
from hpctune.sampling.unwind import MAX_DEPTH, unwind

SP = 0x7000_0000
ARM = CommonEntry(4, -8, 30, 0, False, False, bytes.fromhex("0c1f00"))
X86 = CommonEntry(1, -8, 16, 0, False, False, bytes.fromhex("0c0708 9001"))


class Constructed(AddressSpace):
    """Function number N lies at N * 0x1000, with the given call frame instructions."""

    def __init__(self, machine, common, **functions):
        super().__init__(0, Modules(machine=machine))
        self._common, self._functions = common, list(functions.items())

    def site(self, address):
        if not 1 <= address >> 12 <= len(self._functions):
            return None
        (name, code), start = self._functions[(address >> 12) - 1], address & ~0xFFF
        rules = FunctionRules(self._common, start, Cursor(bytes.fromhex(code)))
        return CodeSite(Frame(name, entry=start), rules.at(address))


def unwound(space, pc, words, **values):
    registers = [0] * 33
    registers[space.machine.pc], registers[space.machine.sp] = pc, SP
    for name, value in values.items():
        registers[int(name[1:])] = value
    frames, complete = unwind(space, registers, struct.pack(f"<{len(words)}Q", *words))
    return [(frame.name, frame.return_address) for frame in frames], complete


def test_aarch64_leaf_and_signed_return_addresses():
    space = Constructed(AARCH64, ARM, start="071e", caller="41 2d 41 0e10 9d02 9e01", leaf="")
    signed = 0x007B_0000_0000_1010

    assert unwound(space, 0x3004, [0, signed], r30=0x2020) == (
        [("start", 0), ("caller", 0x1010), ("leaf", 0x2020)],
        True,
    )
    assert unwound(space, 0x2004, [], r30=signed) == ([("start", 0), ("caller", 0x1010)], True)


def test_a_frame_register_is_taken_from_the_callee_that_saved_it():
    space = Constructed(X86_64, X86, start="0710", by_rbx="0c0310", saves_rbx="0e10 8302")

    frames, complete = unwound(space, 0x3001, [SP + 24, 0x2020, 0, 0, 0x1010], r3=12345)

    assert ([name for name, _ in frames], complete) == (["start", "by_rbx", "saves_rbx"], True)


def test_a_register_popped_in_an_epilogue_is_taken_as_it_is():
    space = Constructed(X86_64, X86, start="0710", by_rbp="0c0610", epilogue="8602")

    assert unwound(space, 0x3001, [0x2020, 0, 0x1010], r6=SP + 8)[1]


def test_a_stack_that_is_cut_off_keeps_its_inner_frames():
    space = Constructed(X86_64, X86, huge="0e808004", leaf="")

    assert unwound(space, 0x2001, [0x1010]) == ([("huge", 0), ("leaf", 0x1010)], False)
    assert unwound(space, 0x2001, [0xBAD0000]) == ([("leaf", 0)], False)
    assert unwound(space, 0xBAD0000, []) == ([], False)


@pytest.mark.parametrize(("machine", "common"), [(X86_64, X86), (AARCH64, ARM)])
def test_random_rules_never_raise_or_run_on(machine, common):
    chance, depths = random.Random(0), set()
    pieces = "0e10 0e00 0c0610 0d1e 8602 9001 9e01 091006 090610 0710 "
    pieces += "0a 0b 41 c6 140701 0f03760006 1010027700 1607027708"
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", "200"))):
        codes = {
            name: " ".join(
                chance.choices([*pieces.split(), chance.randbytes(2).hex()], k=chance.randrange(5))
            )
            for name in "abc"
        }
        values = [0x1010, 0x2010, 0x3010, SP + 16, SP + 64, 2**64 - 8]
        space = Constructed(machine, common, **codes)

        frames, _ = unwound(space, 0x1008, chance.choices(values, k=32), r6=SP + 16, r30=0x2010)

        depths.add(len(frames))
    assert 3 < max(depths) <= MAX_DEPTH


def test_garbage_stacks_in_real_code_never_raise():
    chance, machine = random.Random(0), this_machine()
    space = AddressSpace(os.getpid(), Modules())
    libc = next(mapping for mapping in read_mappings(os.getpid(), only_code=True) if "libc." in mapping.path)
    for _ in range(100):
        words = [
            chance.choice([chance.randrange(libc.start, libc.end), SP + 8 * chance.randrange(64)])
            for _ in range(97)
        ]
        registers, stack = words[:33], struct.pack("<64Q", *words[33:])
        registers[machine.sp], registers[machine.pc] = SP, chance.randrange(libc.start, libc.end)

        frames, _ = unwind(space, registers, stack)

        assert {frame.module for frame in frames} <= {libc.file_name}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("660fefff 4885ff", (7, 8, {})),  # pxor; test
        ("4154 53 4883ec60 4c896c2408 90", (7, 120, {12: -16, 3: -24, 13: -112})),  # push; push; sub; mov
        ("55 488d3d00000000 4889e5 90", (6, 16, {6: -16})),  # push %rbp; lea; mov %rsp,%rbp
        ("4883ec60 90 4989e6 4881ec80700000", (14, 104, {})),  # sub; mov %rsp,%r14; sub
        ("4885ff 4883ec18", None),
    ],
)
def test_rules_implied_by_an_x86_prologue(code, expected):
    rule = x86_prologue_rule(bytes.fromhex(code), len(bytes.fromhex(code)))

    saved = rule and {register: slot for register, slot in rule.saved.items() if register != X86_64.pc}
    assert (rule and (*rule[:2], saved)) == expected
    assert x86_prologue_rule(bytes.fromhex(code), 0) == entry_rule(X86_64)


def test_remembered_states_are_bounded():
    with pytest.raises(BadElfError):
        FunctionRules(X86, 0, Cursor(b"\x0a" * 100_000)).at(1)
