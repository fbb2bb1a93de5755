"""Slurm may count fewer CPUs than are online, and a job with --exclusive then seems to share its node."""

import os

import pytest

from hpctune.doctor.setup_checks import check_hooks
from hpctune.hardware import allocation
from tests.support.fake_node import CPU, FakeNode


@pytest.mark.parametrize(
    ("answer", "site", "fix"),
    [
        ("CPUEfctv=68 CPUTot=72 Version=22.05.8", "", "Set node_cpus = 68 in the [site] table."),
        ("CPUTot=36 Version=21.08.5", "", "Set node_cpus = 36 in the [site] table."),
        ("CPUEfctv=68 CPUTot=72 Version=22.05.8", "node_cpus = 68", None),
        ("CPUEfctv=68 CPUTot=72 Version=22.05.8", 'exclusive_partitions = ["batch"]', None),
        ("CPUEfctv=72 CPUTot=72 Version=22.05.8", "", None),
        ("CPUEfctv=68 CPUTot=72 Version=24.11.1", "", None),
    ],
)
def test_the_doctor_gives_the_count_to_set(answer, site, fix, tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho NodeName=n1 {answer} Partitions=batch\n")
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "slurm.conf").touch()
    (tmp_path / "site.toml").write_text(f"[site]\n{site}\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("HPCTUNE_SITE_CONFIG", str(tmp_path / "site.toml"))

    checks = check_hooks(FakeNode(tmp_path).put(CPU, online="0-71").roots)

    assert [check.fix for check in checks if check.status == "problem"] == ([fix] if fix else [])


def test_the_jobs_own_message_names_the_setting_too():
    assert "--exclusive" in allocation.SHARED and "node_cpus" in allocation.SHARED
