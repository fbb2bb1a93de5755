"""A real, throw-away Slurm cluster of two nodes, n1 and n2, on loopback. It needs root.

Both nodes are this machine, so they share its host name and its /sys: SLURMD_NODENAME tells them apart.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

TOOLS = ("root", "munged", "slurmctld", "slurmd", "srun")
NODES = ("n1", "n2")
MPI_ENVIRONMENT = {
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def wait_for(condition, what, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    @property
    def environment(self):
        """The caller's, as it is now, with what srun and Open MPI need."""
        return {**os.environ, **MPI_ENVIRONMENT, "SLURM_CONF": str(self.folder / "slurm.conf")}

    def run(self, *command, env=None, timeout=200, **options):
        """Runs a command with its output captured as text. `env` adds variables."""
        options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
        environment = self.environment | (env or {})
        words = [str(word) for word in command]
        return subprocess.run(
            words, env=environment, capture_output=True, text=True, timeout=timeout, **options
        )

    def wait_until_idle(self):
        """Returns once no job is left and every epilog has run."""
        wait_for(lambda: not self.run("squeue", "-h").stdout, "the queue to empty")

    def logs(self):
        return "\n".join(f"{log.name}: {log.read_text()[-2000:]}" for log in self.folder.glob("*.log"))


@contextlib.contextmanager
def cluster(settings=None, cgroup_conf="CgroupPlugin=cgroup/v1", node_extra="", files=()):
    """`settings` adds to or replaces keys of slurm.conf, such as {"Prolog": path}. `files` go beside it."""
    with tempfile.TemporaryDirectory(prefix="slurm") as name, contextlib.ExitStack() as daemons:
        folder = Path(name)
        folder.chmod(0o755)
        for part in ("state", *(f"{kind}/{node}" for kind in ("spool", "tmp") for node in NODES)):
            (folder / part).mkdir(parents=True)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        (folder / "slurm.conf").write_text(_slurm_conf(folder, settings or {}, node_extra))
        # Even when unused, this keeps slurmd from asking systemd for a scope.
        (folder / "cgroup.conf").write_text(cgroup_conf + "\n")
        for file, text in dict(files).items():
            (folder / file).write_text(text)
        slurm = Cluster(folder)

        def start(log, *command):
            with open(folder / f"{log}.log", "w") as output:
                daemon = subprocess.Popen(
                    command, env=slurm.environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
            daemons.callback(daemon.wait)
            daemons.callback(daemon.terminate)

        names = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start(
            "munge",
            "munged",
            "--foreground",
            "--force",
            *(f"--{k}={folder}/munge.{v}" for k, v in names.items()),
        )
        wait_for((folder / "munge.sock").exists, "munge")
        start("slurmctld", "slurmctld", "-D", "-c")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        try:
            wait_for(
                lambda: slurm.run("sinfo", "-h", "-t", "idle", "-o", "%D").stdout.strip() == "2", "the nodes"
            )
        except AssertionError as error:
            raise AssertionError(slurm.logs()) from error
        try:
            yield slurm
        finally:
            if jobs := slurm.run("squeue", "-h", "-o", "%A").stdout.split():
                slurm.run("scancel", "--full", *jobs)
                slurm.wait_until_idle()


def _free_ports(count):
    with contextlib.ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def _slurm_conf(folder, settings, node_extra):
    controller, *ports = _free_ports(1 + len(NODES))
    values = {
        "ClusterName": "test",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
        "SlurmctldPort": controller,
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.sock",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool/%n",
        "TmpFS": folder / "tmp/%n",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd-%n.pid",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
        "PrologFlags": "Alloc",
        "KillWait": 5,
        "ReturnToService": 2,
    } | settings
    if "CPUs=" not in node_extra:
        node_extra += f" CPUs={len(os.sched_getaffinity(0))}"
    lines = [f"{key}={value}" for key, value in values.items()]
    lines += [
        f"NodeName={node} NodeHostname=127.0.0.1 NodeAddr=127.0.0.1 Port={port} {node_extra}"
        for node, port in zip(NODES, ports, strict=True)
    ]
    return "\n".join([*lines, f"PartitionName=test Nodes={','.join(NODES)} Default=YES State=UP", ""])
