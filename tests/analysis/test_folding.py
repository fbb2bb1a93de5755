import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.analysis.job import JobSummary
from hpctune.analysis.job.folding import fold
from hpctune.sampling.progress.printed import WHOLE_PROGRAM
from hpctune.store.records import RegionRecord, StackRecord
from hpctune.views.report import listings
from tests.support.runs import make_record

OWN = ["train.py", "evaluate", "Net.forward"]
LIBRARY = ["Module._call_impl", "no_grad.<locals>.decorate", "Linear.forward", "Tensor.backward", "backward"]
IS_LIBRARY = dict.fromkeys(OWN, False) | dict.fromkeys(LIBRARY, True)


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("train.py no_grad.<locals>.decorate evaluate Module._call_impl", "train.py evaluate"),
        (
            "evaluate Module._call_impl Net.forward Linear.forward sgemm",
            "evaluate Net.forward Linear.forward",
        ),
        ("train.py Tensor.backward backward cuLaunchKernel [wait]", "train.py Tensor.backward [wait]"),
        ("train.py torch::mul at::native::mul kernel", "train.py torch::mul"),
        ("tsl::ThreadFn xla::Compile llvm::run", "tsl::ThreadFn"),
        ("train.py my_solver my_kernel", "train.py my_solver my_kernel"),
        ("Tensor.backward backward sgemm", "Tensor.backward backward sgemm"),
    ],
)
def test_a_library_is_shown_by_its_first_public_function(path, shown):
    assert fold(tuple(path.split()), IS_LIBRARY) == tuple(shown.split())


@given(st.lists(st.sampled_from([*IS_LIBRARY, "sgemm", "at::mul", "[wait]"]), unique=True))
def test_every_function_of_the_users_stays_and_so_does_the_order(path):
    folded = fold(tuple(path), IS_LIBRARY)
    assert list(folded) == [name for name in path if name in folded or name in OWN]


def test_a_region_inside_a_framework_goes_by_the_users_function():
    inner = ("train.py", "evaluate", "Module._call_impl")
    record = make_record(
        runtime_s=9,
        regions=[RegionRecord(inner, 9, None, "visit", 9, 9)],
        stacks=[StackRecord((*inner, "Linear.forward", "sgemm"), 9)],
        python_functions=IS_LIBRARY,
    )
    job = JobSummary([record])
    assert listings.tree(job).rows == [
        ["train.py", "100.0%", ""],
        ["└ evaluate", "100.0%", "region"],
        ["  └ Linear.forward", "100.0%", ""],
    ]
    assert listings.regions(job).rows[0][0] == "evaluate"


def test_a_program_that_is_one_region_has_no_such_function_in_its_tree():
    regions = [RegionRecord(WHOLE_PROGRAM, 9, None, "step", 9, 9)]
    record = make_record(runtime_s=9, regions=regions, stacks=[StackRecord(("main",), 9)])
    tree = listings.tree(JobSummary([record]))
    assert tree.rows == [["main", "100.0%", ""]] and "as one region" in tree.caption
