import pytest

from hpctune.config.site import Site
from hpctune.hardware.allocation import holds_whole_node
from tests.support.fake_node import CPU, FakeNode

MIXED = {"JOB_CPUS_PER_NODE": "72(x2),36,72", "NODELIST": "r[1-2]n[08],gpu[09-10]"}


@pytest.mark.parametrize(
    ("variables", "site", "whole"),
    [
        ({"JOB_EXCLUSIVE": "NODE", "JOB_OVERSUBSCRIBE": "NO"}, {}, True),
        ({"JOB_EXCLUSIVE": "NO", "JOB_OVERSUBSCRIBE": "NO", "JOB_CPUS_PER_NODE": "4"}, {}, False),
        ({"JOB_EXCLUSIVE": "USER", "JOB_OVERSUBSCRIBE": "NO"}, {}, False),
        ({"JOB_EXCLUSIVE": "TOPO", "JOB_OVERSUBSCRIBE": "NO", "JOB_CPUS_PER_NODE": "72"}, {}, True),
        ({"JOB_OVERSUBSCRIBE": "NO", "JOB_CPUS_PER_NODE": "36"}, {}, True),
        ({"JOB_OVERSUBSCRIBE": "OK", "JOB_CPUS_PER_NODE": "71"}, {}, False),
        ({"JOB_OVERSUBSCRIBE": "USER"}, {}, False),
        ({"JOB_OVERSUBSCRIBE": "YES", "JOB_CPUS_PER_NODE": "72"}, {}, False),
        ({"JOB_CPUS_PER_NODE": "72(x1000)"}, {}, True),
        ({"JOB_CPUS_PER_NODE": "36"}, {}, False),
        ({"JOB_CPUS_PER_NODE": "36"}, {"node_cpus": 36}, True),
        ({"JOB_PARTITION": "batch"}, {}, None),
        ({"JOB_PARTITION": "batch"}, {"exclusive_partitions": ("batch",)}, True),
        ({"JOB_PARTITION": "batch", "JOB_CPUS_PER_NODE": "1"}, {"exclusive_partitions": ("big",)}, False),
    ],
)
def test_each_slurm_versions_rule(tmp_path, variables, site, whole):
    roots = FakeNode(tmp_path).put(CPU, online="0-71").roots
    environ = {f"SLURM_{name}": value for name, value in variables.items()}
    assert holds_whole_node(environ, roots, Site(**site)) is whole


@pytest.mark.parametrize(
    ("name", "whole"), [("r2n08", True), ("gpu09", False), ("gpu10", True), ("lost", False)]
)
def test_only_this_nodes_count_matters(tmp_path, name, whole):
    environ = {f"SLURM_{key}": value for key, value in MIXED.items()} | {"SLURMD_NODENAME": name}
    assert holds_whole_node(environ, FakeNode(tmp_path).put(CPU, online="0-71").roots, Site()) is whole


@pytest.mark.parametrize(
    ("variables", "whole"),
    [({"CPUS_ON_NODE": "8"}, True), ({"THREADS_PER_CORE": "1"}, True), ({"CPUS_ON_NODE": "4"}, False)],
)
def test_one_thread_on_every_core_is_a_whole_node(tmp_path, variables, whole):
    environ = {f"SLURM_{name}": value for name, value in variables.items()} | {"PATH": str(tmp_path)}
    roots = FakeNode(tmp_path).cpus(8, threads=2).roots
    assert holds_whole_node(environ | {"SLURM_JOB_CPUS_PER_NODE": "4"}, roots, Site()) is whole
