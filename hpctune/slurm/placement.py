"""Which rank of which launch this process is, read from what its launcher left in the environment."""

import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hpctune.proc_stat import read_status
from hpctune.slurm.lists import expand_counts

Environ = Mapping[str, str]

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here


class Placement(NamedTuple):
    """A count or an index is None where the launcher does not tell."""

    rank: int
    size: int | None
    local_rank: int
    local_size: int | None
    node: str
    node_index: int | None
    node_count: int | None
    job_id: str | None
    run_id: str  # shared by the ranks of one launch, and by no other launch
    node_list: str = ""  # in Slurm's short form
    out: str = ""  # a digest of the folder that was asked for: ranks that ask for different ones are apart

    @property
    def default_folder_name(self) -> str:
        return "hpctune-" + re.sub(r"-c\w{8}\b", "", self.run_id)


def locate(environ: Environ, out: str | None = None) -> Placement:
    """Call this once, before forking: with no launcher, the process itself names the run."""
    # Under mpirun, Slurm's rank variables describe mpirun's daemon, so Slurm comes last.
    found = _open_mpi(environ) or _hydra(environ) or _pals(environ) or _srun(environ)
    if found is None:
        return _alone(environ)
    # The start script counts the runs of a rank that is a script. All ranks' second runs belong together.
    if (turn := _number(environ, "_HPCTUNE_TURN") or 1) > 1:
        found = found._replace(run_id=f"{found.run_id}-{turn}")
    if out:
        found = found._replace(out=_digest(out))
    if found.node_count == 1 or (found.size is not None and found.size == found.local_size):
        return found._replace(node_index=0, node_count=1)
    return found


def _open_mpi(environ: Environ) -> Placement | None:
    rank = _number(environ, "OMPI_COMM_WORLD_RANK")
    if rank is None:
        return None
    # The name space of version 4 has only 16 bits of its own; the transport key is random.
    identity = environ.get("OMPI_MCA_orte_precondition_transports") or environ.get("PMIX_NAMESPACE")
    # Ranks started over ssh know no job id, and all must arrive at one name.
    over_ssh = (environ.get("OMPI_MCA_plm") or environ.get("PRTE_MCA_plm")) in ("rsh", "ssh")
    return Placement(
        rank=rank,
        size=_number(environ, "OMPI_COMM_WORLD_SIZE"),
        local_rank=_number(environ, "OMPI_COMM_WORLD_LOCAL_RANK") or 0,
        local_size=_number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE"),
        node=_node(environ),
        node_index=None,
        node_count=_number(environ, "OMPI_MCA_orte_num_nodes"),
        job_id=_job_id(environ),
        run_id=_mpi_run_id({} if over_ssh else environ, identity),
    )


def _hydra(environ: Environ) -> Placement | None:
    rank, local_rank = _number(environ, "PMI_RANK"), _number(environ, "MPI_LOCALRANKID")
    if rank is None or local_rank is None:
        return None
    size, local_size = _number(environ, "PMI_SIZE"), _number(environ, "MPI_LOCALNRANKS")
    # Hydra copies the first node's environment to every rank, SLURMD_NODENAME included.
    # Its proxy, one per node, still has the node's own.
    proxy = _hydra_proxy()
    own = proxy.environ if proxy else environ
    identity = environ.get("I_MPI_HYDRA_UUID")
    node_index = node_count = None
    if proxy:
        identity = identity or (_birth(proxy.pid) if size == local_size else proxy.option("--control-port"))
        if _number(own, "SLURM_TASK_PID") == proxy.pid:
            node_index, node_count = _number(own, "SLURM_NODEID"), _number(own, "SLURM_STEP_NUM_NODES")
            identity = f"{identity} {_step(own)}"  # MPIEXEC_PORT_RANGE gives each launch the same port
    return Placement(
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=local_size,
        node=_node(own) if proxy or size == local_size else _node({}),
        node_index=node_index,
        node_count=node_count,
        job_id=_job_id(environ),
        run_id=_mpi_run_id(environ, identity),
    )


def _pals(environ: Environ) -> Placement | None:
    rank = _number(environ, "PALS_RANKID")
    if rank is None or _step(environ) is not None:  # `srun --mpi=cray_shasta` sets some of these too.
        return None
    return Placement(
        rank=rank,
        size=_number(environ, "PMI_SIZE"),
        local_rank=_number(environ, "PALS_LOCAL_RANKID") or 0,
        local_size=_number(environ, "PALS_LOCAL_SIZE"),
        node=_node({}),
        node_index=_number(environ, "PALS_NODEID"),
        node_count=None,
        job_id=_job_id(environ),
        run_id=_mpi_run_id(environ, environ.get("PALS_APID")),
    )


def _srun(environ: Environ) -> Placement | None:
    rank, step = _number(environ, "SLURM_PROCID"), _step(environ)
    size = _number(environ, "SLURM_NTASKS")
    in_batch_script = step is None and ("SLURM_TASK_PID" in environ or environ.get("ENVIRONMENT") == "BATCH")
    # Only the first task of `srun --pty` has the terminal, so the others take no part in what is typed there.
    is_typed = rank == 0 and _number(environ, "SLURM_TASK_PID") != os.getpid()
    in_interactive_shell = "SLURM_PTY_PORT" in environ and (size == 1 or is_typed)
    if rank is None or _job_id(environ) is None or in_batch_script or in_interactive_shell:
        return None
    node_index = _number(environ, "SLURM_NODEID")
    node_count = _number(environ, "SLURM_STEP_NUM_NODES") or _number(environ, "SLURM_NNODES")
    per_node = expand_counts(environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if per_node:
        node_count = len(per_node)
    else:
        per_node = expand_counts(environ.get("SLURM_NTASKS_PER_NODE", ""))
    local_size = None
    if node_index is not None and node_index < len(per_node):
        local_size = per_node[node_index]
    elif len(set(per_node)) == 1:
        local_size = per_node[0]
    elif node_count == 1:
        local_size = size
    return Placement(
        rank=rank,
        size=size,
        local_rank=_number(environ, "SLURM_LOCALID") or 0,
        local_size=local_size,
        node=_node(environ),
        node_index=node_index,
        node_count=node_count,
        job_id=_job_id(environ),
        run_id=_within_job(environ, str(step or 0)) + _cluster_mark(environ),
        node_list=environ.get("SLURM_STEP_NODELIST", ""),
    )


def _cluster_mark(environ: Environ) -> str:
    """Another cluster, as a test one that is set up anew, gives out the same job ids."""
    # Slurm 23.11 dropped the first. The parts of a heterogeneous job need not agree on the start.
    start = "" if "SLURM_HET_SIZE" in environ else environ.get("SLURM_JOB_START_TIME", "")
    mark = environ.get("SLURM_WORKING_CLUSTER") or environ.get("SLURM_CLUSTER_NAME", "") + start
    return f"-c{_digest(mark)}" if mark else ""


def _alone(environ: Environ) -> Placement:
    # The digest tells apart processes that start in the same second, on any node.
    launch = f"{time.strftime('%Y%m%d-%H%M%S')}-{_digest(_birth(os.getpid()))}"
    return Placement(0, 1, 0, 1, _node(environ), 0, 1, _job_id(environ), _within_job(environ, launch))


def _mpi_run_id(environ: Environ, identity: str | None) -> str:
    step = _step(environ)
    if not identity and step is not None:
        return _within_job(environ, str(step))
    return _within_job(environ, f"mpi-{_digest(identity or _birth(os.getppid()))}")


def _within_job(environ: Environ, launch: str) -> str:
    job_id, restarts = _job_id(environ), _number(environ, "SLURM_RESTART_COUNT")
    if job_id is None:
        return launch
    return f"{job_id}.{launch}-r{restarts}" if restarts else f"{job_id}.{launch}"


def _job_id(environ: Environ) -> str | None:
    """Each array task has its own; the tasks of a heterogeneous step all see their leader's."""
    job_id = _number(environ, "SLURM_JOB_ID")
    return None if job_id is None else str(job_id)


def _step(environ: Environ) -> int | None:
    step = _number(environ, "SLURM_STEP_ID")
    return step if step is not None and step < _FIRST_SPECIAL_STEP else None


def _node(environ: Environ) -> str:
    return environ.get("SLURMD_NODENAME") or os.uname().nodename


def _number(environ: Environ, name: str) -> int | None:
    text = environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


class _Proxy(NamedTuple):
    pid: int
    arguments: list[str]
    environ: Environ

    def option(self, name: str) -> str | None:
        return dict(zip(self.arguments, self.arguments[1:], strict=False)).get(name)


def _hydra_proxy() -> _Proxy | None:
    for pid in ancestors():
        arguments = read_process(pid, "cmdline").split("\0")
        if arguments[0].endswith("pmi_proxy"):
            variables = (entry.partition("=") for entry in read_process(pid, "environ").split("\0"))
            return _Proxy(pid, arguments, {name: value for name, _, value in variables})
    return None


def ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 1:
        yield pid
        status = read_status(pid)
        pid = status.parent if status else 0


def _birth(pid: int) -> str:
    """Names one process among all that any node has run: the host, the id and the start time."""
    status = read_status(pid)
    return f"{os.uname().nodename} {pid} {status.started if status else ''}"


def read_process(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:  # It has ended, or is another user's.
        return ""
