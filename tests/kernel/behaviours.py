"""How Linux's files behave, and hpctune on them. Each function runs on the real kernel and on the fake."""

import errno
import os

from hpctune.hardware import files
from hpctune.hardware.recovery.restore import repair
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from tests.kernel.nodes import RealNode
from tests.kernel.sequences import hook

ALL = []


def behaviour(function):
    ALL.append(function)
    return function


def on_the_real_kernel(name):
    (node := RealNode()).reset()
    globals()[name](node)


def refusal(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return error.errno
    return None


def site_limit(node, khz):
    for cpu in (0, 1):
        files.write_number(node.limit(cpu), khz)
    node.settle()


def take(node, job_id=None):
    return take_knobs(node.roots, job_id, lambda notice: None)


@behaviour
def limits_are_rounded_inwards_and_clamped_silently(node):
    for requests, shown in (
        ((1_100_000, 2_500_000), [1_200_000, 2_400_000]),
        ((0, 2400), [800_000, 800_000]),
        ((9_000_000, 9_000_000), [3_000_000, 3_000_000]),
    ):
        for end, khz in zip(("min", "max"), requests, strict=True):
            files.write_number(node.limit(0, end), khz)
        assert node.limits(0) == shown, (requests, node.limits(0))
        assert node.requests()[0] == list(requests)
    files.write_number(node.limit(0, "min"), 1_900_000)
    files.write_number(node.limit(0), 1_950_000)
    # With no step between the two, Linux 6.1 takes the one above and 6.12 the one below.
    assert node.limits(0) in ([2_000_000] * 2, [1_800_000] * 2), node.limits(0)


@behaviour
def the_maximum_wins_and_the_minimum_returns(node):
    files.write_number(node.limit(0, "min"), 2_000_000)
    files.write_number(node.limit(0), 1_000_000)
    assert node.limits(0) == [1_000_000, 1_000_000]
    files.write_number(node.limit(0), 3_000_000)
    assert node.limits(0) == [2_000_000, 3_000_000]


@behaviour
def a_cap_hides_the_request_until_it_lifts(node):
    files.write_number(node.limit(0), 2_200_000)
    node.cap(1_500_000)
    assert (node.limits(0)[1], node.limits(1)[1]) == (1_400_000, 1_400_000)
    node.cap(0)
    assert (node.limits(0)[1], node.limits(1)[1]) == (2_200_000, 3_000_000)


@behaviour
def only_numbers_are_taken(node):
    for path in (node.limit(0), node.uncore("max")):
        assert refusal(files._write, path, b"fast\n", 0) == errno.EINVAL


@behaviour
def an_offline_cpu_refuses_and_keeps_its_request(node):
    files.write_number(node.limit(1), 1_600_000)
    node.plug(False)
    assert refusal(files.read_number, node.limit(1)) == errno.EBUSY
    assert refusal(files.write_number, node.limit(1), 3_000_000) == errno.EBUSY
    node.plug(True)
    assert node.limits(1)[1] == 1_600_000


@behaviour
def the_uncore_truncates_at_once_and_checks_no_order(node):
    files.write_number(node.uncore("max"), 1_099_999)
    assert [files.read_number(node.uncore(end)) for end in ("min", "max")] == [1_200_000, 1_000_000]
    assert files.read_number(node.uncore("current")) == 1_000_000
    assert refusal(files.write_number, node.uncore("max"), 99_999) == errno.EINVAL
    node.uncore_floor(1_200_000)
    assert refusal(files.write_number, node.uncore("min"), 1_000_000) == errno.EINVAL


@behaviour
def a_user_may_write_and_read_only_what_is_granted(node):
    def refusals():
        with node.as_user():
            writes = [
                refusal(files.write_number, path, 2_000_000) for path in (node.limit(0), node.uncore("max"))
            ]
            return {
                *writes,
                *(refusal(files.read_number, path) for path in (node.counter, node.uncore("current"))),
            }

    assert refusals() == {errno.EACCES}
    hook(node, "prolog")
    assert refusals() == {None}
    hook(node, "epilog")
    assert refusals() == {errno.EACCES}


@behaviour
def a_cap_during_the_prolog_does_not_last(node):
    for site_khz in (3_000_000, 2_200_000):
        node.reset()
        site_limit(node, site_khz)
        before = node.state()
        node.cap(1_500_000)
        hook(node, "prolog")
        node.cap(0)
        hook(node, "epilog")
        assert node.state() == before, site_khz


@behaviour
def a_cap_that_comes_in_mid_job_fails_no_restore(node):
    before = node.state()
    hook(node, "prolog")
    with node.as_user():
        (held := take(node, "7")).apply(Setting(core=2000))
    node.cap(1_500_000)
    with node.as_user():
        assert held.restore() == []
    assert "cannot" not in hook(node, "epilog")
    assert node.state() == before


@behaviour
def with_no_hooks_a_run_tells_a_cap_from_the_sites_limit(node):
    site_limit(node, 2_200_000)
    before, held = node.state(), take(node)
    held.apply(Setting(core=1000))
    assert (held.grid.top["core"], held.restore(), node.state()) == (2200, [], before)
    node.cap(1_500_000)
    held = take(node)
    node.cap(0)
    assert ([axis.name for axis in held.grid.axes], held.restore(), node.state()) == (["uncore"], [], before)


@behaviour
def a_repair_spares_an_administrators_limit_and_is_not_fooled_by_a_cap(node):
    def tune():
        held = take(node)
        held.apply(Setting(core=2000, uncore=1600))
        held._journal.close(is_restored=False)
        node.settle()

    tune()
    files.write_number(node.limit(0), 2_400_000)
    files.write_number(node.limit(1), 1_200_000)
    node.settle()
    assert repair(node.roots) == []
    assert [node.limits(0)[1], node.limits(1)[1], node.state()[1][1]] == [2_400_000, 1_200_000, 2_400_000]
    node.reset()
    before = node.state()
    tune()
    node.cap(1_200_000)
    assert (repair(node.roots), node.state()) == ([], before)


@behaviour
def a_cpu_that_goes_offline_stops_nothing_and_is_restored_when_back(node):
    before = node.state()
    hook(node, "prolog")
    held = take(node, "7")
    held.apply(Setting(core=2000))
    node.plug(False)
    held.apply(Setting(core=1600))
    assert node.limits(0)[1] == 1_600_000
    node.plug(True)
    held.check()
    assert node.limits(1)[1] == 1_600_000
    node.plug(False)
    held.restore()
    hook(node, "epilog")
    assert "no access given" not in hook(node, "prolog")
    node.plug(True)
    hook(node, "epilog")
    assert node.state() == before


@behaviour
def a_job_that_may_not_tune_is_told_of_the_cap(node):
    node.cap(1_500_000)
    hook(node, "prolog")
    with node.as_user():
        try:
            take_knobs(node.roots, "7", print, ["core"])
        except HpctuneError as error:
            reason = str(error)
    hook(node, "epilog")
    assert "throttling" in reason and os.stat(node.limit(0)).st_uid == 0
