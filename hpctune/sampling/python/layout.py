"""Where each CPython version keeps what hpctune reads, in bytes, on 64-bit Linux."""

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
    frame_globals: int
    frame_slots: int  # The local variables begin here, and the stack of values follows them.
    code_stack_size: int
    code_names: int  # of the globals and attributes that it uses
    code_variables: tuple[int, ...]  # the tuples that hold the variables' names, in the order of the slots
    code_flags: int | None = None  # not needed where each chain of frames ends in a dummy
    object_type: int = 8
    text_length: int = 16
    text_state: int = 32
    text_kind_bit: int = 2  # in that word; the flags for compact and ASCII strings follow its three bits
    text_ascii: int = 48  # where the characters of an ASCII string begin
    text_wide: int = 72  # and of any other


# CPython keeps these fixed across the patch releases of a version.
_FIXED = {
    9: InterpreterLayout(9, 40, 8, 8, 176, (24,), 24, 32, None, 104, 112, 48, 360, 32, 64, (72, 88, 80), 36),
    10: InterpreterLayout(
        10, 40, 8, 8, 176, (24,), 24, 32, None, 104, 112, 48, 352, 32, 64, (72, 88, 80), 36
    ),
    11: InterpreterLayout(11, 48, 16, 8, 160, (56, 8), 48, 32, 68, 112, 128, 8, 72, 68, 32, (96,), 48),
    12: InterpreterLayout(
        12, 48, 72, 8, 144, (56, 0), 8, 0, 70, 112, 128, 24, 72, 64, 32, (96,), text_ascii=40, text_wide=56
    ),
}

# From 3.13 on, the runtime begins with its own table of offsets. These are the words of it that are read.
_LISTED_AT = {
    13: (5, 9, 21, 25, 23, 29, 30, 32, 33, 35, 37, 41, 45, 69, 68, 70),
    14: (5, 9, 24, 28, 26, 32, 33, 35, 36, 40, 42, 46, 51, 79, 78, 80),
    15: (5, 9, 24, 31, 26, 40, 41, 43, 44, 48, 50, 54, 59, 91, 90, 92),
}
RUNTIME_HEAD_BYTES = 8 * 93
KNOWN_VERSIONS = f"3.{min(_FIXED)} to 3.{max(_LISTED_AT)}"


def layout_of(minor: int, runtime_head: bytes) -> InterpreterLayout | None:
    """None for other versions."""
    if minor not in _LISTED_AT:
        return _FIXED.get(minor)
    if len(runtime_head) < RUNTIME_HEAD_BYTES or not runtime_head.startswith(b"xdebugpy"):
        return None
    words = memoryview(runtime_head)[:RUNTIME_HEAD_BYTES].cast("Q")
    (
        interpreters, threads, next_thread, thread_id, current_frame, previous, executable, slots, owner,
        file_name, qualified_name, variables, object_type, length, state, ascii_size,
    ) = (words[index] for index in _LISTED_AT[minor])  # fmt: skip
    is_free_threaded = bool(words[2])
    return InterpreterLayout(
        minor=minor,
        runtime_interpreter=interpreters + 8,  # `main` follows the listed `head`
        interpreter_threads=threads,
        thread_next=next_thread,
        thread_id=thread_id,
        thread_frame=(current_frame,),
        frame_previous=previous,
        frame_code=executable,
        frame_entry_flag=owner,
        code_file=file_name,
        code_name=qualified_name,
        frame_globals=24,
        frame_slots=slots,
        code_stack_size=variables - 32,
        code_names=variables - 64,
        code_variables=(variables,),
        object_type=object_type,
        text_length=length,
        text_state=state,
        text_kind_bit=8 if is_free_threaded and minor >= 14 else 2,
        text_ascii=ascii_size,
        text_wide=ascii_size + 16,
    )
