"""Where each CPython version keeps what a stack walk needs, in bytes, on 64-bit Linux."""

import struct
from typing import NamedTuple


class InterpreterLayout(NamedTuple):
    minor: int
    runtime_interpreter: int  # _PyRuntimeState.interpreters.main
    interpreter_threads: int
    thread_next: int
    thread_id: int  # the kernel's id from 3.11 on; before, the pthread_t
    thread_frame: tuple[int, ...]  # pointers to follow to the innermost frame
    frame_previous: int
    frame_code: int
    frame_entry_flag: int | None  # the byte that tells where a native call of the evaluation loop begins
    code_file: int
    code_name: int  # the qualified name from 3.11 on
    code_flags: int | None = None  # not needed where each chain of frames ends in a dummy
    object_type: int = 8
    text_length: int = 16
    text_state: int = 32
    text_ascii: int = 48  # where the characters of an ASCII string begin
    text_wide: int = 72  # and of any other


# CPython keeps these fixed across the patch releases of a version.
_FIXED = {
    9: InterpreterLayout(9, 40, 8, 8, 176, (24,), 24, 32, None, 104, 112, 36),
    10: InterpreterLayout(10, 40, 8, 8, 176, (24,), 24, 32, None, 104, 112, 36),
    11: InterpreterLayout(11, 48, 16, 8, 160, (56, 8), 48, 32, 68, 112, 128, 48),
    12: InterpreterLayout(12, 48, 72, 8, 144, (56, 0), 8, 0, 70, 112, 128, text_ascii=40, text_wide=56),
}

RUNTIME_HEAD_BYTES = 568


def layout_of(minor: int, runtime_head: bytes) -> InterpreterLayout | None:
    """None for other versions. From 3.13 on, the runtime begins with its own table of offsets."""
    if minor != 13:
        return _FIXED.get(minor)
    if len(runtime_head) < RUNTIME_HEAD_BYTES or not runtime_head.startswith(b"xdebugpy"):
        return None

    def listed(place: int) -> int:
        return int(struct.unpack_from("Q", runtime_head, place)[0])

    return InterpreterLayout(
        minor=13,
        runtime_interpreter=listed(40) + 8,  # `main` follows the listed `head`
        interpreter_threads=listed(72),
        thread_next=listed(168),
        thread_id=listed(200),
        thread_frame=(listed(184),),
        frame_previous=listed(232),
        frame_code=listed(240),
        frame_entry_flag=listed(264),
        code_file=listed(280),
        code_name=listed(296),
        object_type=listed(360),
        text_length=listed(552),
        text_state=listed(544),
        text_ascii=listed(560),
        text_wide=listed(560) + 16,
    )
