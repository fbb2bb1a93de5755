"""The mpiexec of HPE Cray's PALS."""

from hpctune.slurm.launchers.grammar import Grammar, LauncherOption, names, read_plain_option

_VALUED = names("""
    configfile cpu-bind d depth env envlist genv genvlist gpu-bind host hostfile hostlist hosts mem-bind n np
    path pmi ppn rlimits soft umask wdir
""")
_FLAGS = names("""
    abort-on-failure envall envnone genvall genvnone h help l label line-buffer no-abort-on-failure no-label
    no-line-buffer no-transfer no-vni single-node-vni transfer v verbose version
""")


def _read_option(word: str, following: str) -> LauncherOption:
    return read_plain_option(word, _FLAGS, _VALUED)


GRAMMAR = Grammar(
    _read_option,
    refused={
        "configfile": "keeps the programs in a file",
        "path": "tells the launcher alone where the program is",
    },
    copies_program_unless="no-transfer",
)
