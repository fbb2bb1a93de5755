"""Slurm's srun, which reads its options with getopt_long."""

from hpctune.slurm.launchers.grammar import Grammar, LauncherOption, names

_SHORT_VALUED = "AbBcCdDeFGiJLmMnNopqrStTwWx"
_SHORT_FLAGS = "EhHlOQsuvVXZ"
_SHORT_OPTIONAL = "IkK"  # Their value can only be attached to them.

# Those with an optional value count as flags, for the same reason.
_FLAGS = names("""
    async bcast compress consolidate-segments contiguous debugger-test disable-status exact exclusive
    external-launcher help hold immediate interactive kill-on-bad-exit label multi-prog nice no-allocate
    no-kill oom-kill-step overcommit overlap oversubscribe parsable preserve-env propagate pty quiet
    quit-on-interrupt reboot resv-ports send-libs spread-job spread-segments stepmgr test-only unbuffered
    usage use-min-nodes verbose version wait-for-children whole x11
""")
_VALUED = names("""
    accel-bind account acctg-freq bb bbf bcast-exclude begin chdir cluster-constraint clusters comment
    constraint container container-id core-spec cores-per-socket cpu-bind cpu-freq cpu_bind cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution epilog error exclude export extra
    extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags
    het-group hint ignore-signals input job-name jobid licenses mail-type mail-user mcs-label mem mem-bind
    mem-per-cpu mem-per-gpu mem-update mem_bind mincpus mpi msg-timeout network nodefile nodelist nodes ntasks
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output pack-group partition
    power prefer priority profile prolog qos relative reservation runtime segment signal slurmd-debug
    sockets-per-node switches task-epilog task-prolog tasks-per-node thread-spec threads threads-per-core time
    time-min tmp tres-bind tres-per-task uid wait wckey
""")


def _read_option(word: str, following: str) -> LauncherOption:
    return _read_long(word[2:]) if word.startswith("--") else _read_bundle(word[1:])


def _read_long(text: str) -> LauncherOption:
    name, equals, _ = text.partition("=")
    if name not in _FLAGS | _VALUED:
        completions = [known for known in _FLAGS | _VALUED if known.startswith(name)]
        if len(completions) != 1:  # SPANK plugins add options of their own.
            return LauncherOption(name, (0,) if equals else (0, 1))
        name = completions[0]
    return LauncherOption(name, (0,) if equals or name in _FLAGS else (1,))


def _read_bundle(letters: str) -> LauncherOption:
    rest = letters.lstrip(_SHORT_FLAGS)
    if not rest or rest[0] in _SHORT_OPTIONAL:
        return LauncherOption(letters, (0,))
    if rest[0] in _SHORT_VALUED:
        return LauncherOption(rest[0], (0,) if rest[1:] else (1,))
    return LauncherOption(letters, (0, 1))


GRAMMAR = Grammar(
    _read_option,
    refused={
        "multi-prog": "keeps the programs in a file",
        "bcast": "would copy hpctune in place of the program",
        **dict.fromkeys(
            ["container", "container-id", "container-image", "container-name", "environment", "runtime"],
            "starts the ranks in a container that may lack hpctune",
        ),
    },
)
