"""Runs a function's call frame instructions, to learn where its caller's registers are at each address.

The CFA (canonical frame address) is the stack pointer as it was in the caller, before the call.
"""

from bisect import bisect_right
from typing import Literal, NamedTuple

from hpctune.sampling.binary.cursor import Cursor
from hpctune.sampling.binary.elf import BadElfError

_MAX_REGISTER = 32  # Higher numbers are vector registers, which never lead to a caller.
_MAX_REMEMBERED = 64


class RegisterPlace(NamedTuple):
    """Where a caller's register is, other than in the usual slot at an offset from the CFA."""

    kind: Literal["undefined", "register", "cfa_plus", "at_expression", "expression"]
    number: int = 0
    code: bytes = b""


UNDEFINED = RegisterPlace("undefined")


class Rule(NamedTuple):
    cfa_register: int  # -1 where `cfa_code` gives the CFA
    cfa_offset: int
    cfa_code: bytes
    saved: dict[int, int | RegisterPlace]  # by register; an int is the offset of its slot from the CFA
    return_register: int
    is_signal_frame: bool = False


class CommonEntry(NamedTuple):
    """A common information entry (CIE): what many functions share."""

    code_factor: int
    data_factor: int
    return_register: int
    pointer_encoding: int
    has_augmentation: bool
    is_signal_frame: bool
    instructions: bytes


class FunctionRules:
    """Decodes only as far as the highest address that was asked for."""

    def __init__(self, common: CommonEntry, start: int, instructions: Cursor) -> None:
        self._common = common
        self._location = start
        self._rule = Rule(-1, 0, b"", {}, common.return_register, common.is_signal_frame)
        self._initial: dict[int, int | RegisterPlace] = {}
        self._remembered: list[Rule] = []
        self._ends: list[int] = []
        self._rules: list[Rule] = []
        self._instructions = Cursor(common.instructions)
        while not self._instructions.finished:
            self._step()
        self._initial, self._instructions = self._rule.saved, instructions

    def at(self, address: int) -> Rule:
        while self._location <= address and not self._instructions.finished:
            self._step()
        row = bisect_right(self._ends, address)
        return self._rules[row] if row < len(self._rules) else self._rule

    def _step(self) -> None:
        code, factor = self._instructions, self._common.data_factor
        op = code.fixed(1)
        match op & 0xC0 or op:
            case 0x40:  # advance_loc
                self._advance((op & 0x3F) * self._common.code_factor)
            case 0x80:  # offset
                self._save(op & 0x3F, code.leb128() * factor)
            case 0x0E | 0x13:  # def_cfa_offset, and its factored form
                offset = code.leb128() if op == 0x0E else code.leb128(signed=True) * factor
                self._set_cfa(self._rule.cfa_register, offset)
            case 0xC0 | 0x06:  # restore, restore_extended
                register = code.leb128() if op == 0x06 else op & 0x3F
                self._save(register, self._initial.get(register))
            case 0x00 | 0x2C | 0x2D:  # nop; aarch64 return address signing, which the unwinder always masks
                pass
            case 0x01:  # set_loc
                self._advance(code.pointer(self._common.pointer_encoding) - self._location)
            case 0x02 | 0x03 | 0x04:  # advance_loc1, 2, 4
                self._advance(code.fixed(1 << op - 2) * self._common.code_factor)
            case 0x05 | 0x11:  # offset_extended
                self._save(code.leb128(), code.leb128(signed=op == 0x11) * factor)
            case 0x07 | 0x08:  # undefined, same_value
                self._save(code.leb128(), UNDEFINED if op == 0x07 else None)
            case 0x09:  # register
                self._save(code.leb128(), RegisterPlace("register", code.leb128()))
            case 0x0A if len(self._remembered) < _MAX_REMEMBERED:  # remember_state
                self._remembered.append(self._rule)
            case 0x0B if self._remembered:  # restore_state
                self._rule = self._remembered.pop()
            case 0x0C:  # def_cfa
                self._set_cfa(code.leb128(), code.leb128())
            case 0x12:  # def_cfa_sf
                self._set_cfa(code.leb128(), code.leb128(signed=True) * factor)
            case 0x0D:  # def_cfa_register
                self._set_cfa(code.leb128(), self._rule.cfa_offset)
            case 0x0F:  # def_cfa_expression
                self._set_cfa(-1, self._rule.cfa_offset, code.block())
            case 0x10:  # expression
                self._save(code.leb128(), RegisterPlace("at_expression", code=code.block()))
            case 0x16:  # val_expression
                self._save(code.leb128(), RegisterPlace("expression", code=code.block()))
            case 0x14 | 0x15:  # val_offset
                self._save(code.leb128(), RegisterPlace("cfa_plus", code.leb128(signed=op == 0x15) * factor))
            case 0x2E:  # GNU_args_size
                code.leb128()
            case _:
                raise BadElfError(f"bad call frame instruction {op:#x}")

    def _advance(self, distance: int) -> None:
        self._location += distance
        self._ends.append(self._location)
        self._rules.append(self._rule)

    def _set_cfa(self, register: int, offset: int, code: bytes = b"") -> None:
        self._rule = Rule(register, offset, code, *self._rule[3:])

    def _save(self, register: int, place: int | RegisterPlace | None) -> None:
        if register <= _MAX_REGISTER:
            saved = dict(self._rule.saved)
            if place is None:
                saved.pop(register, None)
            else:
                saved[register] = place
            self._rule = self._rule._replace(saved=saved)
