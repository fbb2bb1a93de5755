import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.regions.stacks import simplify
from hpctune.sampling.sampler import Frame


def names(text):
    frames = tuple(Frame(word.partition("/")[0], word.partition("/")[2] or "app") for word in text.split())
    return " ".join(frame.name for frame in simplify(frames, complete=True).frames)


@pytest.mark.parametrize(
    ("raw", "simple"),
    [
        ("_start __libc_start_main/libc.so.6 libc@1+0x2/libc.so.6 main f", "main f"),
        ("app@9+0x1 __libc_start_main/libc.so.6 libc@1+0x2/libc.so.6 app@9+0x5 app@9+0x7", "main app@9+0x7"),
        ("main f PMPI_Wait/libmpi.so.40 opal_progress/libopen-pal.so.40", "main f [wait]"),
        ("main MPI_Allreduce my_operator", "main [wait]"),
        ("main mpi_send/libmpi_mpifh.so.40", "main [wait]"),
        ("main mpi_setup", "main mpi_setup"),
        ("main solve/libmpi_solver_tools.so", "main solve"),
        ("main f GOMP_parallel/libgomp.so.1 f._omp_fn.0 g", "main f f._omp_fn.0 g"),
        ("main f GOMP_parallel/libgomp.so.1 gomp@1+0x3/libgomp.so.1 syscall/libc.so.6", "main f [wait]"),
        ("main f __kmpc_fork_call/libomp.so.5 body __kmpc_barrier/libomp.so.5", "main f body [wait]"),
        ("main fib fib fib add", "main fib add"),
        ("main even odd even odd leaf", "main even odd leaf"),
        ("clone3/libc.so.6 start_thread/libc.so.6 worker memcpy/libc.so.6", "worker memcpy"),
    ],
)
def test_stacks_are_reduced_to_the_calls_that_matter(raw, simple):
    assert names(raw) == simple


@given(st.lists(st.sampled_from(["main", "f", "g", "MPI_Wait", "GOMP_parallel", "_start", "x/libc.so.6"])))
def test_no_name_comes_twice_and_a_wait_comes_last(words):
    simple = names(" ".join(words)).split()
    assert len(simple) == len(set(simple))
    assert "[wait]" not in simple[:-1]
    assert not {"MPI_Wait", "GOMP_parallel"} & set(simple)


@pytest.mark.parametrize(
    "frames",
    [
        (Frame("mca_fit.py", "mca_fit.py", kind="python"), Frame("fit", "mca_fit.py", kind="python")),
        (Frame("ld.py", "ld.py", kind="python"), Frame("hipJoint", "ld.py", kind="python")),
        (Frame("main", "MPI.exe"), Frame("solve", "MPI.exe")),
        (Frame("main", "ld-score"), Frame("solve", "ld-score")),
        (Frame("main", "app"), Frame("MPI_Halo", kind="mark"), Frame("pack", "app")),
        (Frame("[mca_sim]", "mca_sim", kind="process"),),
    ],
)
def test_a_users_program_script_or_mark_may_be_named_like_a_runtime(frames):
    assert simplify(frames, complete=True).frames == frames
