"""Stand-ins for NVIDIA's libraries, and a node whose hooks and jobs find them."""

import contextlib
import ctypes
import mmap
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

from hpctune.hardware import allocation
from tests.support import fake_node
from tests.support.faults import kill_all, processes_of
from tests.support.hooked import AS_NOBODY, HPCTUNE, NOBODY, forget_nobody, need_nobody, public_folder
from tests.support.slurm import wait_for

SOURCES = Path(__file__).parents[1] / "gpus"
FIELDS = """
    low high writes is_divided is_lost is_foreign hangs application_mhz tick millijoules
    is_not_persistent starts_late minor_shift throttle_reasons owner locker trespasses
"""
STATIC = ("--policy", "static", "--gpu-mhz", "1000", "--core-mhz", "2000")


class Gpu(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in FIELDS.split()]


def build_program(folder):
    """The runtime is stripped, as the real one is."""
    library = Path(folder, "libcudart.so.12")
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "-s", "-o", library, SOURCES / "runtime.c"], check=True)
    subprocess.run(["gcc", "-O2", "-o", Path(folder, "train"), SOURCES / "train.c", library], check=True)
    return Path(folder, "train"), library


class GpuNode:
    def __init__(self, folder):
        self.folder, self.node = folder, fake_node.small(folder, os.cpu_count())
        for number in range(4):
            (self.node.roots.dev / f"nvidia{number}").touch()
        (state := folder / "gpus").write_bytes(bytes(4 * ctypes.sizeof(Gpu)))
        state.chmod(0o666)
        with state.open("r+b") as file:
            self.gpus = (Gpu * 4).from_buffer(mmap.mmap(file.fileno(), 0))
        flags = "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", f'-DSTATE="{state}"'
        subprocess.run(["gcc", *flags, "-o", folder / "libnvidia-ml.so.1", SOURCES / "nvml.c"], check=True)
        (folder / "work").mkdir()
        os.chown(folder / "work", NOBODY, NOBODY)
        self.environ = self.node.environ | {
            "LD_LIBRARY_PATH": str(folder),
            "HPCTUNE_SITE_CONFIG": str(folder / "site.toml"),
            "HOME": str(folder / "work"),
            "PATH": "/usr/bin",
        }
        self.job = {"SLURM_JOB_ID": "70000007", "SLURM_JOB_UID": str(NOBODY), "SLURM_JOB_OVERSUBSCRIBE": "NO"}
        self.configure("")

    def configure(self, line):
        (self.folder / "site.toml").write_text(f"[site]\nlend_energy = true\nset_gpu_clocks = true\n{line}")

    def share(self, line=""):
        """Lets jobs tune their own GPUs, and stands in for Slurm's controller."""
        self.configure(f"gpus_on_shared_nodes = true\n{line}")
        (self.folder / "slurm.conf").write_text("GresTypes=gpu,shard\n")
        (self.folder / "gres").write_text("gpu:a100:4(S:0,1),shard:16\n")
        (folder := self.folder / "bin").mkdir(exist_ok=True)
        squeue = f'case "$*" in *-O*) cat {self.folder}/requests ;; *) cat {self.folder}/states ;; esac'
        for name, script in (("sinfo", f"cat {self.folder}/gres"), ("squeue", squeue)):
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        slurm = {"SLURM_CONF": str(self.folder / "slurm.conf"), "SLURMD_NODENAME": "n1"}
        self.environ |= slurm | {"PATH": f"{folder}:/usr/bin"}

    def queue(self, kinds):
        """The running jobs, each with the kind of resource that it asked for."""
        (self.folder / "states").write_text("".join(f"{job}|RUNNING|n1\n" for job in kinds))
        requests = (f"{job}|N/A|gres:{kind}:1|N/A|N/A|\n" for job, kind in kinds.items())
        (self.folder / "requests").write_text("".join(requests))

    def shared_job(self, job_id, numbers, uid=NOBODY):
        """The variables of a job that has these GPUs, and not the whole node."""
        variables = {"ID": job_id, "UID": uid, "OVERSUBSCRIBE": "OK", "GPUS": ",".join(map(str, numbers))}
        return {f"SLURM_JOB_{name}": str(value) for name, value in variables.items() if value != ""}

    def by_index(self, index):
        return self.gpus[3 - index]

    def limits(self):
        return [gpu.high for gpu in self.gpus]

    def hook(self, name, job=None):
        command, environ = [sys.executable, "-m", "hpctune", name], self.environ | (job or self.job)
        return subprocess.run(command, env=environ, capture_output=True, text=True).stderr

    def start(self, *flags, environ=(), as_user=True, job=None):
        """A run whose program says when it has begun, and ends with its input."""
        options = (AS_NOBODY if as_user else {}) | {"cwd": self.folder / "work", "text": True}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [HPCTUNE, "run", *flags, "--", "sh", "-c", "echo started; cat; echo result"]
        environ = self.environ | (job or self.job) | dict(environ)
        process = subprocess.Popen(command, env=environ, **pipes, **options)
        assert process.stdout.readline() == "started\n"
        return process

    def setter(self):
        return processes_of(self.node).get("hpctune-setter", [])


@contextlib.contextmanager
def gpu_node(is_powered=True):
    need_nobody()
    with public_folder() as folder:
        node = GpuNode(folder)
        try:
            with node.node.powered() if is_powered else contextlib.nullcontext():
                yield node
        finally:
            kill_all(node.node)
            forget_nobody(node.node)


FAULTS = (
    "none",
    "kill the setter",
    "stop the setter",
    "kill the agent",
    "kill the job",
    "hang NVML",
    "lose a GPU",
)


def fault_trial(node, seed, fault=None):
    """Gives the fault and its harms. A driver that hangs or has lost a GPU recovers in the end."""
    luck, harms = random.Random(seed), []
    fault, gpu, before = fault or luck.choice(FAULTS), node.gpus[luck.randrange(4)], node.node.state()
    is_early = fault != "kill the agent" and fault != "kill the job" and luck.random() < 0.4

    def strike():
        gpu.hangs, gpu.is_lost = fault == "hang NVML", fault == "lose a GPU"
        if fault.endswith("the setter"):
            os.kill(
                *wait_for(node.setter, "the setter"), signal.SIGKILL if "kill" in fault else signal.SIGSTOP
            )
        elif fault == "kill the agent":
            os.kill(*processes_of(node.node)["hpctune-agent"], signal.SIGKILL)
        elif fault == "kill the job":
            kill_all(node.node, owner=NOBODY)

    node.hook("prolog")
    if is_early:
        strike()
    with node.start(*STATIC) as job:
        if not is_early:
            harms += ["it was not tuned"] * (0 in node.limits())
            strike()
        output = job.communicate()[0]
    if fault != "kill the job" and (job.returncode, output) != (0, "result\n"):
        harms.append(f"the job ended with {job.returncode}")
    if outlasts := (gpu.hangs or gpu.is_lost) and luck.random() < 0.3:
        node.hook("epilog")
    is_owed = outlasts and any(node.limits())
    harms += ["a lock was forgotten"] * bool(is_owed and not allocation.node_grant(node.node.roots))
    gpu.hangs = gpu.is_lost = 0
    node.hook("epilog")
    harms += ["a clock is locked"] * any(node.limits()) + ["the setter lives"] * bool(node.setter())
    return fault, harms + ["a file is changed"] * (node.node.state() != before)
