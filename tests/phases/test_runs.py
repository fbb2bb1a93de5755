"""What a run folder adds to the power: the code that ran, the clocks, and the parts of the node."""

import numpy as np
import pytest
from msgspec.structs import replace

from hpctune.agent import profile
from hpctune.analysis.job import JobSummary
from hpctune.model.activity import Activity
from hpctune.model.settings import Setting
from hpctune.phases.naming.regions import SampledCode, join_across_clock_changes
from hpctune.phases.table import Span
from hpctune.protocol.messages import Costs, Sampled
from hpctune.regions.activity import ActivityLog
from hpctune.sampling.sampler import Frame, Sample
from hpctune.store.records import RegionRecord
from hpctune.store.run_folder.clocks import clock_changes_before
from hpctune.store.run_folder.reader import open_run
from hpctune.store.run_folder.writer import RunWriter
from tests.support.runs import CHOSEN, COMPUTE, MEMORY, STARTED_UNIX_S, node_data


def written(folder, timeline, power=None, **fields):
    """A run of 10 s, at 200 W unless `power` is given."""
    record, own_power, _ = node_data(turns=1, turn=((COMPUTE, 10, 200),))
    record = replace(record, **fields)
    RunWriter(folder, record).flush(record, power or own_power, timeline)
    return folder


def phases(result):
    return [(phase["label"], round(phase["end_s"], 1)) for phase in result["phases"]]


def energies(result):
    return {total["label"]: round(total["energy_j"]) for total in result["labels"]}


def test_a_region_has_the_energy_that_the_report_gives_it(cli, tmp_path):
    # Two ranks of three compute all along, and the third streams: the phases alone would give all to one.
    timeline = [(0, rank, path, CHOSEN[0]) for rank, path in enumerate([COMPUTE, COMPUTE, MEMORY])]
    regions = [RegionRecord(COMPUTE, 6, 1200, None, 0, 1), RegionRecord(MEMORY, 3, 600, None, 0, 1)]
    run = written(tmp_path, timeline, regions=regions, ranks=[0, 1, 2])
    reported = JobSummary(open_run(run).nodes["n1"].read_records()).regions
    assert energies(cli("phases", run, "--json")) == {
        **{region.path[-1]: region.energy_j for region in reported},
        "(outside regions)": 200,
    }


def test_brief_pauses_that_add_up_are_not_given_to_the_region(cli, tmp_path):
    timeline = [
        (n / 2 + at, 0, path, CHOSEN[0]) for n in range(20) for at, path in ((0, COMPUTE), (0.3, None))
    ]
    run = written(tmp_path, timeline, regions=[RegionRecord(COMPUTE, 6, 1200, None, 0, 1)])
    result = cli("phases", run, "--json")
    assert energies(result) == {"compute": 1200, "app": 800}
    assert sum(p["energy_j"] for p in result["phases"] if p["label"] == "compute") == pytest.approx(1200)


def test_stretches_outside_regions_are_named_by_what_ran(cli, tmp_path):
    start_up = ("train.py", "_find_and_load")
    timeline = [(0.5, 0, start_up, CHOSEN[0]), (2, 0, None, CHOSEN[0]), (7, 0, COMPUTE, CHOSEN[0])]
    paths = [("train.py",), ("train.py", "load"), (), ("train.py", "solve", "compute")]
    activity = Activity(paths, [0.2, 2, 4, 6], [0, 1, 2, 3])
    run = written(tmp_path, timeline, regions=[RegionRecord(COMPUTE, 3, 600, None, 0, 1)], activity=activity)
    result = cli("phases", run, "--json")
    assert phases(result) == [
        ("train.py", 2),
        ("load", 4),
        ("(asleep or blocked)", 6),
        ("solve", 7),
        ("compute", 10),
    ]
    assert energies(result) == {
        "compute": 600,
        "train.py": 400,
        "load": 400,
        "(asleep or blocked)": 400,
        "solve": 200,
    }


def test_a_thread_is_logged_under_its_program_and_its_main_call():
    def stack(program, *names):
        start = Frame("_start", program), Frame("__libc_start_main", "libc.so.6")
        return *start, *(Frame(name, program) for name in ("main", *names))

    log = ActivityLog()
    for tick in range(600):
        if tick < 200:
            frames = stack("mesh", "refine", f"kernel{tick // 6 % 3}")
        elif tick < 400:
            continue
        else:
            frames = stack("gzip", "gzip@12ab+0x4f0")
        log.add(Sample(tick / 100, 1, 1, 0.01, frames))
    assert [(round(time_s), path) for time_s, path in log.take()] == [
        (0, ("mesh", "refine")),
        (2, ()),
        (4, ("gzip",)),
    ]


@pytest.mark.parametrize(
    ("own", "libraries", "path"),
    [
        (["train.py", "evaluate"], ["Module._call_impl", "Linear.forward"], ("train.py", "evaluate")),
        (["train.py", "load", "load.<locals>.<listcomp>"], [], ("train.py", "load")),
        (["train.py"], ["torch/__init__.py", "functional.py"], ("train.py", "torch/__init__.py")),
    ],
)
def test_python_is_logged_under_the_users_own_function(own, libraries, path):
    frames = tuple(Frame(name, kind="python", is_library=name in libraries) for name in own + libraries)
    log = ActivityLog()
    log.add(Sample(0, 1, 1, 0.01, frames))
    assert log.take() == [(0, path)]


def test_a_long_activity_keeps_its_long_stretches_in_bounded_space(monkeypatch):
    monkeypatch.setattr(profile, "MAX_ACTIVITY_CHANGES", 20)
    changes = [
        (0, ("app", "read")),
        *((100 + n, ("app", "solve", "ab"[n % 2])) for n in range(200)),
        (300, ("tar",)),
    ]
    node = profile.NodeProfile()
    for change in changes:
        node.add(0, Sampled([], [], Costs(0, 0, 0, None), [change]))
        node.add(1, Sampled([], [], Costs(0, 0, 0, None), [(change[0], ("another rank",))]))
    activity = node.activity(0)
    paths = [activity.paths[code] for code in activity.path]
    assert len(paths) <= 20 and activity.time_s[:2] == [0, 100]
    assert (paths[0], paths[-1]) == (("app", "read"), ("tar",))
    assert all(path[:2] == ("app", "solve") for path in paths[1:-1])


def test_a_new_clock_is_no_new_phase_for_a_model(tmp_path):
    timeline = [(0, 0, COMPUTE, CHOSEN[0]), (3, 0, COMPUTE, Setting(core=1200)), (7, 0, MEMORY, CHOSEN[0])]
    files = open_run(written(tmp_path, timeline)).nodes["n1"]
    changes = clock_changes_before(files, STARTED_UNIX_S, np.arange(100) / 10 + 0.05)
    sampled = SampledCode(np.repeat([0, 1], [70, 30]), ["compute", "stream"], 2, changes)
    spans = [Span(0, 10, "ft"), Span(10, 31, "cg"), Span(31, 70, "ep"), Span(70, 100, "mg")]
    assert join_across_clock_changes(spans, sampled) == [
        Span(0, 10, "ft"),
        Span(10, 70, "ep"),
        Span(70, 100, "mg"),
    ]


@pytest.mark.parametrize("source", ["run", "columns", "sum"])
def test_work_that_moves_between_parts_is_a_new_phase_at_the_same_total(cli, tmp_path, source):
    random = np.random.default_rng(0)
    dram = np.repeat([20, 60, 20], [30, 40, 30]) + random.normal(0, 1, 100)
    package = np.repeat([180, 140, 180], [30, 40, 30]) + random.normal(0, 2, 100)
    samples = np.column_stack([np.arange(1, 101) / 10, package, dram]).tolist()
    path, flags = tmp_path / "log.csv", ["--sum"] if source == "sum" else []
    if source == "run":
        power = [row for t, p, d in samples for row in ((t, 0.1, "package-0", p), (t, 0.1, "dram-0", d))]
        path = written(tmp_path, [], power, regions=[])
    elif source == "columns":
        path.write_text("t_s,watts,dram_w\n" + "".join(f"{t},{p + d},{d}\n" for t, p, d in samples))
    else:
        path.write_text(
            "t_s,domain,watts\n" + "".join(f"{t},package-0,{p}\n{t},dram-0,{d}\n" for t, p, d in samples)
        )
    assert phases(cli("phases", path, "--json", *flags)) == [("A", 3), ("B", 7), ("A", 10)]
