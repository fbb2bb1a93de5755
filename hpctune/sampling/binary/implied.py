"""Unwind rules inferred from the machine code, for hand-written code that has no table or an empty one."""

import re

from hpctune.sampling.binary.rules import RegisterPlace, Rule
from hpctune.sampling.machine import AARCH64, X86_64, Machine

PROLOGUE_BYTES = 384
ARM_SIGNAL_RETURN = bytes.fromhex("681180d2 010000d4")  # mov x8, #139; svc #0

_X86_DWARF_NUMBERS = (0, 2, 1, 3, 7, 6, 4, 5, *range(8, 16))  # by a register's number in machine code
_X86_PROLOGUE_STEP = (
    rb"(?s)\xf3\x0f\x1e\xfa"  # endbr64
    rb"|(?P<push>\x41?[\x50-\x57])"
    rb"|\x48(?:\x83\xec(?P<byte>[\x00-\x7f])|\x81\xec(?P<word>....))"  # sub $n, %rsp
    # mov %register, n(%rsp)
    rb"|(?P<store>[\x48\x4c]\x89(?:[\x1c\x24\x2c\x34\x3c]\x24|[\x5c\x64\x6c\x74\x7c]\x24[\x00-\x7f]))"
)
# The stack pointer is copied to a register, as a frame pointer or before the stack is realigned.
_X86_FRAME_POINTER = rb"\x48\x89\xe5"
_X86_STACK_SWITCH = rb"[\x48\x49]\x89[\xe0-\xe7](?=\x48[\x81\x83][\xec\xe4])"
_ARM_SIGNAL_REGISTERS_AT = 312  # in the kernel's rt_sigframe


def entry_rule(machine: Machine) -> Rule:
    """At a function's first instruction, and all through a stub."""
    saved: dict[int, int | RegisterPlace] = {machine.link: -8} if machine.link == machine.pc else {}
    return Rule(machine.sp, machine.entry_cfa_offset, b"", saved, machine.link)


def x86_prologue_rule(code: bytes, offset: int) -> Rule | None:
    """At this offset into a function that starts with `code`, as the kernels of OpenBLAS do.
    None where it builds its frame in some other way."""
    rule, at = entry_rule(X86_64), 0
    size, saved = rule.cfa_offset, rule.saved
    while (step := re.match(_X86_PROLOGUE_STEP, code[at:])) and at + step.end() <= offset:
        at += step.end()
        if push := step["push"]:
            size += 8
            saved.setdefault(_X86_DWARF_NUMBERS[push[-1] & 7 | len(push) - 1 << 3], -size)
        elif store := step["store"]:
            register = _X86_DWARF_NUMBERS[store[2] >> 3 & 7 | (store[0] & 4) << 1]
            saved.setdefault(register, int.from_bytes(store[4:], "little") - size)
        else:
            size += int.from_bytes(step["byte"] or step["word"] or b"", "little")
    body = code[at:offset]
    keeps_frame_pointer = (size, saved.get(X86_64.fp)) == (16, -16)
    if copy := re.search(_X86_FRAME_POINTER if keeps_frame_pointer else _X86_STACK_SWITCH, body):
        return rule._replace(
            cfa_register=_X86_DWARF_NUMBERS[copy[0][2] & 7 | (copy[0][0] & 1) << 3], cfa_offset=size
        )
    builds_frame_later = size == 8 and re.search(_X86_FRAME_POINTER + rb"|\x48[\x81\x83]\xec", body)
    return None if builds_frame_later else rule._replace(cfa_offset=size)


def arm_signal_rule() -> Rule:
    """The kernel's aarch64 signal return code has no table."""

    def slot(register: int) -> bytes:
        offset = _ARM_SIGNAL_REGISTERS_AT + 8 * register
        return bytes((0x70 + AARCH64.sp, offset & 0x7F | 0x80, offset >> 7))  # DW_OP_breg31

    saved: dict[int, int | RegisterPlace] = {
        n: RegisterPlace("at_expression", code=slot(n)) for n in range(AARCH64.pc + 1)
    }
    return Rule(-1, 0, slot(AARCH64.sp) + b"\x06", saved, AARCH64.pc, is_signal_frame=True)
