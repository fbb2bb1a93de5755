import os
from pathlib import Path

import pytest

from hpctune import config
from hpctune.config.run_options import as_flags, left_to_the_partition, resolve, split_arguments
from hpctune.config.site import Site, read_site
from hpctune.doctor.setup_checks import check_site
from hpctune.model.errors import HpctuneError

POLICY = """
[site]
max-slowdown = 10
power_cap = 400
lend_energy = true
[site.partition.GPU-long]
Max_Slowdown = 3
power_cap = 2000
[site.partition.debug]
power_cap = inf
lend_energy = false
[Run]
max_slowdown = 4
seed = 1
[Run.Partition.GPU-long]
max-slowdown = 2
power_offset = 300
"""


def write_site(text):
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text(text)


@pytest.mark.parametrize(
    ("partition", "bound", "cap", "lends"),
    [
        ("GPU-long", 3, 2000, True),
        ("GPU-long,debug", 3, 2000, True),
        ("gpu_long", 10, 400, True),
        ("debug", 10, None, False),
        ("", 10, 400, True),
    ],
)
def test_a_partition_overrides_only_the_keys_that_it_names(monkeypatch, partition, bound, cap, lends):
    write_site(POLICY)
    monkeypatch.setenv("SLURM_JOB_PARTITION", partition)
    site = read_site()
    assert (site.max_slowdown, site.power_cap_for(None), site.lend_energy) == (bound, cap, lends)


def test_the_lower_of_the_two_caps_applies():
    assert [Site(power_cap=400).power_cap_for(asked) for asked in (300, 500, None)] == [300, 400, 400]
    assert Site().power_cap_for(300) == 300


def test_a_users_file_beats_the_sites_defaults_for_a_partition(monkeypatch):
    write_site(POLICY)
    monkeypatch.setenv("SLURM_JOB_PARTITION", "GPU-long")
    assert (resolve({}).max_slowdown, resolve({}).seed) == (2, 1)
    config.user_file().parent.mkdir()
    config.user_file().write_text("[run]\nmax_slowdown = 1\nseed = 2\n[run.partition.GPU-long]\nseed = 3\n")
    options = resolve({})
    assert (options.max_slowdown, options.seed, options.power_offset) == (1, 3, 300)


@pytest.mark.parametrize(("flags", "bound"), [({}, 2), ({"max_slowdown": 4}, 4)])
def test_a_line_that_is_launched_from_a_login_node_gets_its_partitions_defaults(monkeypatch, flags, bound):
    write_site(POLICY)
    passed_on = as_flags(resolve(flags), without=left_to_the_partition(flags))
    monkeypatch.setenv("SLURM_JOB_PARTITION", "GPU-long")
    options = resolve(split_arguments([*passed_on, "app"])[0])
    assert (options.max_slowdown, options.power_offset) == (bound, 300)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[site.partition.a]\nmax_slowdwn = 3", r"\[site.partition.a\].*'max_slowdwn'.*mean max_slowdown"),
        ("[run.partition.a]\npowercap = 3", r"\[run.partition.a\].*'powercap'.*mean power_cap"),
        ("[run]\nmax_slowdwn = 3", r"\[run\].*'max_slowdwn'"),
        ("[site.partitions.a]\nmax_slowdown = 3", "'partitions'"),
        ("[site.partition.a]\npower_cap = -1", r"\[site.partition.a\].*power_cap"),
        ("[site.partition.a]\nledger = '/x'", r"ledger.*move it to \[site\]"),
        ("[site.partition]\nmax_slowdown = 3", "lacks a name"),
        ("[[site.partition.a]]\nmax_slowdown = 3", "lacks a name"),
        ("[partition.a]\nmax_slowdown = 3", r"call it \[site.partition.NAME\]"),
        ("[site]\nmax_slowdown = 3\nmax-slowdown = 4", "twice"),
    ],
)
def test_a_mistake_is_named_to_the_job_and_by_the_doctor(monkeypatch, text, named):
    write_site(text)
    (check,) = check_site()
    monkeypatch.setenv("SLURM_JOB_PARTITION", "a")
    with pytest.raises(HpctuneError, match=named) as caught:
        read_site() and resolve({})
    assert check.status == "problem"
    assert str(caught.value) in check.summary


def test_a_mistake_in_one_partition_leaves_the_others_alone():
    write_site("[site.partition.a]\nmax_slowdwn = 3\n[site.partition.b]\nmax_slowdown = 2")
    assert read_site(partition="b").max_slowdown == 2


def test_the_doctor_shows_each_partition_and_a_name_that_slurm_lacks(monkeypatch):
    write_site(POLICY)
    monkeypatch.setattr("hpctune.doctor.setup_checks.ask", lambda *_: "debug\ngpu-long\n")
    assert [check.summary for check in check_site()][1:] == [
        "Partition GPU-long: max_slowdown = 3.0, power_cap = 2000.0.",
        "Partition debug: power_cap = inf, lend_energy = false.",
        "Slurm has no partition called GPU-long, so its table has no effect.",
    ]
