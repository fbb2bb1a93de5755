import pytest

from hpctune.regions import tree as trees
from hpctune.regions.tree import CallNode, CallTree
from hpctune.sampling.sampler import Frame


def call(own_s, long, **callees):
    made = CallNode("f", time_s=own_s + sum(callee.time_s for callee in callees.values()), long=long)
    made.callees = callees
    return made


def frames(*names):
    return tuple(
        Frame(name, "libgomp.so.1" if name.startswith("gomp") else "app", len(name)) for name in names
    )


@pytest.mark.parametrize(
    ("node", "is_region"),
    [
        (call(1, long=True), True),
        (call(1, long=False), False),
        (call(1, long=None), False),
        (call(0, True, a=call(6, False), b=call(4, True)), True),
        (call(0, True, a=call(4, False), b=call(6, True)), False),
        (call(0, True, a=call(5, False), b=call(5, True)), False),
        (call(0, True, a=call(3, False), b=call(3, False), c=call(4, True)), True),
        (call(3, True, a=call(3, False), b=call(5, True)), True),  # own time counts with the short
    ],
)
def test_the_published_rule(node, is_region):
    assert node.is_region() is is_region


def test_a_caller_is_not_taken_while_a_callee_may_prove_long():
    callee = call(9, long=None)
    caller = call(1, True, callee=callee)
    assert caller.is_region()
    callee.may_be_long = True
    assert not caller.is_region()


def test_waiting_is_never_a_region():
    assert not CallNode("[wait]", time_s=9, long=True).is_region()
    assert not CallNode("barrier_wrapper", time_s=9, wait_s=9, long=True).is_region()
    assert not CallNode("poll", time_s=9, wait_s=6, polling_s=6, long=True).is_region()
    assert CallNode("step_of_an_idle_rank", time_s=9, wait_s=7, long=True).is_region()


def test_a_worker_thread_counts_under_the_function_that_opened_the_construct():
    tree = CallTree()
    opener = tree.locate(frames("main", "solve", "gomp_parallel", "body"), True).calls[-1]
    working = tree.locate(frames("gomp_thread_start", "body", "sqrt"), True, opener)
    idle = tree.locate(frames("gomp_thread_start", "gomp_barrier_wait"), True, opener)
    assert working.calls[-1].path == ("main", "solve", "body", "sqrt")
    assert idle.calls[-1].path == ("main", "solve", "[wait]")


def test_a_cut_off_stack_joins_its_function_where_that_is_known():
    tree = CallTree()
    assert tree.locate(frames("huge", "leaf"), False).calls[-1].path == ("[cut off]", "huge", "leaf")
    tree.locate(frames("main", "other"), True)
    assert tree.locate(frames("other", "leaf"), False).calls[-1].path == ("main", "other", "leaf")
    assert tree.locate((), False).calls[-1].path == ("[cut off]",)


def test_the_tree_stops_growing_at_its_limit(monkeypatch):
    monkeypatch.setattr(trees, "MAX_CALLS", 10)
    tree = CallTree()
    paths = {tree.locate(frames("main", f"f{n}"), True).calls[-1].path for n in range(100)}
    assert len(paths) == 10
    assert ("main",) in paths


def test_nameless_code_under_python_leaves_the_region_to_the_python_function():
    tree = CallTree()
    stack = tree.locate((Frame("solve", kind="python"), Frame("numpy.so@1f+0x20", "numpy.so")), True)
    tree.add_time(stack, 5)
    for node in stack.calls:
        node.long = True
    assert [node.is_region() for node in stack.calls] == [True, False]


def test_the_leader_gives_addresses_even_if_a_forked_process_showed_the_stack_first():
    tree, stack = CallTree(), frames("main", "solve")
    assert tree.locate(stack, True, addressed=False).calls[-1].entry == 0
    assert tree.locate(stack, True).calls[-1].entry == stack[-1].entry
