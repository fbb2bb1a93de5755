"""Hydra, the mpiexec of MPICH, MVAPICH and Intel MPI."""

import re

from hpctune.slurm.launchers.grammar import LIBRARY, Grammar, LauncherOption, names, read_plain_option

_VALUED = names("""
    bind-to binding bootstrap bootstrap-exec bootstrap-exec-args configfile cpu-bind demux envexcl envlist
    errfile errfile-pattern f g genvexcl genvlist gpus-per-proc grr gtool gtoolfile gwdir host hostfile
    hostlist hosts hosts-group iface launcher launcher-exec localhost machine machinefile machinelist machines
    map-by membind n nameserver np order-nodes outfile outfile-pattern output-from path perhost ppn
    prepend-pattern rankmap rmk s topolib usize wdir
""")
_FLAGS = names("""
    aps debug disable-auto-cleanup disable-hostname-propagation disable-x enable-x envall envnone genvall
    genvnone h help info l nolocal ordered-output pmi-port prepend-rank prepend-timestamp print-all-exitcodes
    print-rank-map profile prot rr silent-abort skip-launch-node trace-collectives trace-pt2pt v V verbose
    version
""")


def _read_option(word: str, following: str) -> LauncherOption:
    option = read_plain_option(word, _FLAGS, _VALUED)
    if option.name in ("trace", "check_mpi") and "=" not in word:  # Intel's may name a library.
        return option._replace(values=(1,) if re.search(LIBRARY, following) else (0, 1))
    if option.name not in ("env", "genv"):
        return option
    # NAME VALUE or NAME=VALUE, where the first word may be attached.
    attached = word.partition("=")[2]
    word_count = 1 if "=" in (attached or following) else 2
    return option._replace(values=(word_count - 1 if attached else word_count,))


GRAMMAR = Grammar(
    _read_option,
    refused={
        "configfile": "keeps the programs in a file",
        "path": "tells the launcher alone where the program is",
        "gdb": "would debug hpctune in place of the program",
    },
)
