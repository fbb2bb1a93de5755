import pytest

from hpctune.sampling.python.interpreter import CallSite
from hpctune.sampling.python.merge import interpreter_module, merge
from hpctune.sampling.sampler import Frame


def native(text):
    """Words are `name@module`, or EVAL for the evaluation loop."""
    text = text.replace("EVAL", "_PyEval_EvalFrameDefault@py").replace("@py", "@python3.11")
    return tuple(Frame(*word.split("@")) for word in text.split())


def merged(native_text, python_text, complete=True):
    loops = [loop.split() for loop in python_text.split("|")]
    python = [[CallSite(Frame(name, kind="python"), 1) for name in loop] for loop in loops]
    result = merge(native(native_text), complete, python)
    assert len(result.callers) == len(result.frames)
    return " ".join(frame.name for frame in result.frames)


START = "_start@py start@libc.so.6 Py_RunMain@py"


def test_a_callback_goes_under_the_native_code_that_made_it():
    stack = f"{START} EVAL call@py minimize@opt.so call@py EVAL call@py sin@libm.so.6"
    assert merged(stack, "app fit | cost") == "app fit minimize cost sin"


def test_native_calls_between_python_frames_are_dropped_when_the_stacks_disagree():
    assert merged(f"{START} EVAL minimize@opt.so EVAL", "app fit") == "app fit"


def test_the_interpreters_own_use_of_libc_is_its_own_time():
    assert merged(f"{START} EVAL new@py malloc@libc.so.6", "app") == "app"
    assert merged(f"{START} EVAL copy@ext.so memcpy@libc.so.6", "app") == "app copy memcpy"


def test_a_cut_off_stack_gets_its_python_callers_back():
    assert merged("deep@ext.so call@py EVAL leaf@ext.so", "app | a | b", complete=False) == "app a b leaf"


def test_time_outside_python_code_has_a_name():
    assert merged(f"{START} finalize@py MPI_Finalize@libmpi.so", "") == "[python] MPI_Finalize"


@pytest.mark.parametrize("module", ["python", "python3.9", "libpython3.13t.so.1.0", "platform-python3.9"])
def test_files_that_hold_an_interpreter(module):
    assert interpreter_module((Frame("f", module),)) == module


@pytest.mark.parametrize(
    "module", ["MPI.cpython-311-x86_64-linux-gnu.so", "libboost_python311.so", "python_bench"]
)
def test_files_that_do_not(module):
    assert interpreter_module((Frame("f", module),)) is None


def test_a_program_with_the_interpreter_linked_in_keeps_its_own_functions():
    stack = "main@app PyRun_SimpleFile@app _PyEval_EvalFrameDefault@app _PyObject_MakeTpCall@app kernel@app"
    assert merged(stack, "steer.py step") == "main steer.py step kernel"
    assert interpreter_module(native(stack)) == "app"
    assert interpreter_module(native("main@app kernel@app")) is None
