"""From a thread's registers and a copy of the top of its stack to its call stack."""

from collections.abc import Sequence
from functools import lru_cache

from hpctune.sampling.address_space import AddressSpace
from hpctune.sampling.binary.elf import BadElfError
from hpctune.sampling.binary.expression import evaluate
from hpctune.sampling.binary.implied import entry_rule
from hpctune.sampling.binary.rules import UNDEFINED, Rule
from hpctune.sampling.machine import X86_64
from hpctune.sampling.memory import read_memory
from hpctune.sampling.sampler import Frame

MAX_DEPTH = 1024
_MAX_CACHED_FRAMES = 1 << 15
_LIVE_BLOCK_BYTES = 4096
_MAX_LIVE_BLOCKS = 64
_MAX_RECOVERIES = 8 * MAX_DEPTH  # bounds the work that damaged rules can cause


class _DeadEndError(Exception):
    """The caller cannot be found."""


def unwind(
    space: AddressSpace, registers: Sequence[int], stack: bytes | memoryview
) -> tuple[tuple[Frame, ...], bool]:
    """The frames, outermost first, and whether they reach the thread's first function.
    The same stack gives the same tuple object. `stack` starts at the stack pointer."""
    walk = _StackWalk(space, registers, stack)
    try:
        walk.run()
        complete = walk.is_credible()
    except (_DeadEndError, BadElfError):
        complete = False
    functions, returns = walk.functions, walk.returns
    if not complete and walk.copied_depth is not None:
        del functions[walk.copied_depth :], returns[walk.copied_depth - 1 :]
    key = (*functions[:1], len(functions), *returns)
    frames = space.stacks.get(key)
    if frames is None:
        if len(space.stacks) * max(len(functions), 32) >= _MAX_CACHED_FRAMES:
            space.stacks.clear()
        calls = reversed(list(zip(functions, [*returns, 0], strict=False)))
        frames = space.stacks[key] = tuple(_frame(*call) for call in calls if call[0].name)
    return frames, complete


@lru_cache(maxsize=4096)
def _frame(function: Frame, return_address: int) -> Frame:
    return function._replace(return_address=return_address)


class _StackWalk:
    """Steps from callee to caller. Most steps need only the stack pointer, so any other register is
    recovered when a rule asks for it."""

    def __init__(self, space: AddressSpace, registers: Sequence[int], stack: bytes | memoryview) -> None:
        self.functions: list[Frame] = []  # innermost first
        self.returns: list[int] = []
        self.copied_depth: int | None = None  # frames found before the first read beyond the copy
        self._space, self._machine, self._registers = space, space.machine, registers
        self._base = registers[space.machine.sp]
        self._words = memoryview(stack)[: len(stack) & ~7].cast("Q")
        self._steps: list[tuple[Rule, int]] = []  # each frame's rule and CFA
        self._live_blocks: dict[int, bytes] = {}
        self._recoveries = 0

    def run(self) -> None:
        machine, space, steps, words, base = self._machine, self._space, self._steps, self._words, self._base
        sp, address, copied_bytes = base, self._registers[machine.pc], 8 * len(words)
        is_sp_unsure = False  # an aarch64 frame pointer points at its own slot, anywhere in the frame
        for depth in range(MAX_DEPTH):
            site = space.sites.get(address) or space.site(address)
            if site is None:
                del self.returns[-1:]
                raise _DeadEndError
            function, rule = site
            self.functions.append(function)
            rule = rule or self._guess_rule(depth)
            cfa_register, cfa_offset, cfa_code, saved, return_register, is_signal_frame = rule
            slot = saved.get(return_register)
            if slot is UNDEFINED:
                return
            if is_sp_unsure and type(fp_slot := saved.get(machine.fp)) is int:
                cfa = self._register(machine.fp, depth) - fp_slot
            elif cfa_register == machine.sp:
                cfa = sp + cfa_offset
            elif cfa_register >= 0:
                cfa = self._register(cfa_register, depth) + cfa_offset
            else:
                cfa = self._evaluate(cfa_code, [], depth)
            if cfa < sp and not is_signal_frame:  # A handler may have a stack of its own.
                raise _DeadEndError
            steps.append((rule, cfa))
            is_sp_unsure = site.rule is None and machine is not X86_64
            if type(slot) is int and 0 <= (at := cfa + slot - base) < copied_bytes and not at & 7:
                caller = words[at >> 3] & machine.address_mask
            else:
                caller = self._register(return_register, depth + 1) & machine.address_mask
            if caller == 0 and site.rule:
                return
            if cfa == sp and caller - 1 == address:
                raise _DeadEndError
            self.returns.append(caller)
            # A call may be a function's last instruction, so look inside it. A signal makes no call.
            sp, address = cfa, caller if is_signal_frame else caller - 1
        del self.returns[-1]
        raise _DeadEndError

    def is_credible(self) -> bool:
        """Callers beyond the copy were read later, when the thread may have moved on. They count
        only if the call that joins them to the copied frames can have led there."""
        if self.copied_depth is None or self.copied_depth > len(self.returns):
            return True
        callee, back = self.functions[self.copied_depth - 1], self.returns[self.copied_depth - 1]
        target = self._direct_call_target(back)
        if target is None or not callee.entry:
            return True
        site = self._space.sites.get(target) or self._space.site(target)
        return target == callee.entry or site is None or not site.function.name

    def _direct_call_target(self, return_address: int) -> int | None:
        code = read_memory(self._space.pid, return_address - 5, 5)
        operand = int.from_bytes(code[1:], "little", signed=True)
        if self._machine is X86_64:
            return return_address + operand if code[:1] == b"\xe8" else None
        distance = (operand & 0x1FFFFFF) - (operand & 0x2000000)
        return return_address - 4 + 4 * distance if operand >> 26 & 0x3F == 0x25 else None  # BL

    def _guess_rule(self, depth: int) -> Rule:
        """Follows the frame pointer, unless this is a leaf that has left its caller in the link register."""
        machine = self._machine
        if depth == 0 and machine.link != machine.pc:
            link = self._registers[machine.link] & machine.address_mask
            caller = self._space.sites.get(link - 1) or self._space.site(link - 1)
            index = self._registers[machine.fp] + 8 - self._base >> 3
            is_recorded = 0 <= index < len(self._words) and self._words[index] & machine.address_mask == link
            if caller and caller.function != self.functions[0] and not is_recorded:
                return entry_rule(machine)
        return Rule(machine.fp, 16, b"", {machine.fp: -16, machine.pc: -8}, machine.pc)

    def _register(self, number: int, depth: int) -> int:
        """A register's value in the frame at this depth."""
        self._recoveries += 1
        if self._recoveries > _MAX_RECOVERIES:
            raise _DeadEndError
        while depth:
            depth -= 1
            rule, cfa = self._steps[depth]
            match place := rule.saved.get(number):
                case None if number == self._machine.sp:
                    return cfa
                case None if number == self._machine.pc != rule.return_register:
                    return self.returns[depth]
                case None:
                    continue
                case int():
                    # In an epilogue the register is already popped, and its slot is below the copy.
                    if depth or cfa + place >= self._base:
                        return self._word(cfa + place)
                case ("register", other, _):
                    number = other
                case ("cfa_plus", offset, _):
                    return cfa + offset
                case ("at_expression", _, code):
                    return self._word(self._evaluate(code, [cfa], depth))
                case ("expression", _, code):
                    return self._evaluate(code, [cfa], depth)
                case _:
                    raise _DeadEndError
        if number >= len(self._registers):
            raise _DeadEndError
        return self._registers[number]

    def _evaluate(self, code: bytes, stack: list[int], depth: int) -> int:
        try:
            return evaluate(code, stack, lambda number: self._register(number, depth), self._word)
        except RecursionError as error:
            raise _DeadEndError from error

    def _word(self, address: int) -> int:
        if address & 7 or not 0 < address < 1 << 63:
            raise _DeadEndError
        if 0 <= (index := address - self._base >> 3) < len(self._words):
            return self._words[index]
        if self.copied_depth is None:
            self.copied_depth = len(self.functions)
        block, at = divmod(address, _LIVE_BLOCK_BYTES)
        if block not in self._live_blocks:
            if len(self._live_blocks) >= _MAX_LIVE_BLOCKS or not self._space.is_current:
                raise _DeadEndError
            self._live_blocks[block] = read_memory(self._space.pid, address - at, _LIVE_BLOCK_BYTES)
        if not (data := self._live_blocks[block][at : at + 8]):
            raise _DeadEndError
        return int.from_bytes(data, "little")
