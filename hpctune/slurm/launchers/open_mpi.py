"""The mpirun of Open MPI 4 and 5."""

from hpctune.slurm.launchers.grammar import Grammar, LauncherOption, names, read_plain_option

_TWO_VALUED = names("mca gmca omca gomca pmixmca gpmixmca prtemca")
_VALUED = names("""
    am app bind-to c cartofile cf cpu-list cpu-set cpus-per-proc cpus-per-rank debugger default-hostfile
    display H hnp host hostfile launch-agent machinefile map-by max-restarts max-vm-size n N np npernode
    npersocket ompi-server output output-directory output-filename path personality ppr prefix preload-files
    rank-by rankfile report-events report-pid report-uri rf runtime-options stdin stream-buffering timeout
    tmpdir tune wd wdir with-ft x xml-file xterm
""")
_FLAGS = names("""
    allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot continuous d debug debug-daemons
    debug-daemons-file debug-devel disable-recovery display-allocation display-devel-allocation
    display-devel-map display-diffable-map display-map do-not-launch do-not-resolve
    enable-instant-on-support enable-recovery fwd-mpirun-port get-stack-traces index-argv-by-rank
    leave-session-attached merge-stderr-to-stdout nolocal nooversubscribe noprefix novm output-proctable
    oversubscribe pernode preload-binary q quiet report-bindings report-child-jobs-separately
    report-state-on-timeout s set-cwd-to-session-dir show-progress tag-output timestamp-output tv
    use-hwthread-cpus use-regexp v V verbose version xml
""")
_VALUED_FROM_VERSION_5 = names("display-topo dvm")
_REFUSED = {
    "app": "keeps the programs in a file",
    "path": "tells the launcher alone where the program is",
    **dict.fromkeys(["s", "preload-binary"], "would copy hpctune in place of the program"),
}


def _read_option(word: str, following: str) -> LauncherOption:
    option = read_plain_option(word, _FLAGS, _VALUED)
    if option.name in _TWO_VALUED:
        return option._replace(values=(1, 2) if "=" in word else (2,))
    if option.name in _VALUED_FROM_VERSION_5 and "=" not in word:
        return option._replace(values=(0, 1))
    if option.name not in _FLAGS | _VALUED:  # Version 5 takes abbreviations.
        return option._replace(name=next((n for n in _REFUSED if n.startswith(option.name)), option.name))
    return option


GRAMMAR = Grammar(_read_option, _REFUSED)
