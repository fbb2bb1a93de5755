"""`hpctune run`: wrap one rank, or put a wrapper before each program of a launcher's line."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from hpctune.model.errors import HpctuneError
from hpctune.protocol.stderr import describe, say
from hpctune.rank import notes
from hpctune.rank import origin as origins


def run(arguments: list[str]) -> None:
    """Returns only when help was asked for. Once the flags are understood, the job runs, come what may."""
    origin = origins.recall(
        {int(n) for n in signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())}
    )
    command = arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    try:
        from hpctune.config import run_options as options
        from hpctune.slurm.launchers import find_as_launcher
        from hpctune.slurm.placement import locate

        try:
            flags, command = options.split_arguments(arguments)
        except HpctuneError as error:
            # Other ranks may have become their program already, and would wait for this one for ever.
            if command and (locate(os.environ).size or 1) > 1:
                raise
            _keep_alone()
            say(str(error))
            sys.exit(2)
        if "help" in flags:
            _keep_alone()
            signal.pthread_sigmask(signal.SIG_SETMASK, origin.blocked)
            return
        command = find_as_launcher(command)
        if (os.environ.get("HPCTUNE_DISABLE") or "0").lower() not in ("0", "no", "false", "off"):
            _become(command, origin)
        if os.environ.get("_HPCTUNE_SHIMMED"):
            _pass_shim(command, origin)
        _start(command, flags, origin)
    except Exception as error:
        if not command:
            say(f"{describe(error)}. Put -- before the program to run it untuned.")
            sys.exit(2)
        say(f"{describe(error)}. The job runs untuned.")
        _become(command, origin)


def _keep_alone() -> None:
    """This process takes no followers, so the ranks that wait to become such must not."""
    notes.give_up(os.environ.pop(notes.VARIABLE, ""), os.getpid())


def _become(command: list[str], origin: origins.Origin, or_else: Sequence[str] = ()) -> NoReturn:
    _keep_alone()
    origins.become(command, origin, or_else)


def _pass_shim(command: list[str], origin: origins.Origin) -> None:
    """Returns only for a launch that is to be wrapped."""
    from hpctune.rank import shim

    if not shim.is_worth_wrapping(command):
        _become(command, origin)
    origin.environment.append(f"{shim.WRAPPED_VARIABLE}=1".encode())
    for name, value in shim.DEFAULTS.items():
        os.environ[name] = os.environ.get(name) or value


def _start(command: list[str], flags: dict[str, object], origin: origins.Origin) -> NoReturn:
    from msgspec.structs import replace

    from hpctune.config.run_options import as_flags, left_to_the_partition, resolve
    from hpctune.rank.wrapper import supervise
    from hpctune.slurm.launchers import UnsafeLineError, wrap_ranks
    from hpctune.slurm.placement import locate

    options = resolve(flags)
    planned = command
    # With --gpu-freq on the line, Slurm holds the GPUs' clock.
    if options.policy != "per-step" and any(map(is_gpu_frequency_flag, command)):
        axes = [axis for axis in (options.tune or "core,uncore").split(",") if axis.strip().lower() != "gpu"]
        options = replace(options, tune=",".join(axes)) if axes else replace(options, policy="monitor")
    try:
        if options.policy == "per-step":
            from hpctune.rank.per_step import plan_step

            planned, options = plan_step(command, options)
        own_flags = as_flags(options, without=left_to_the_partition(flags))
        if launch_line := wrap_ranks(planned, [*own_command(), "run", *own_flags, "--"], os.environ):
            _become(launch_line, origin, or_else=command)
    except UnsafeLineError:
        if options.quiet:
            _become(command, origin)
        raise
    if not any(os.path.exists(os.path.join(folder, command[0])) for folder in ("", *os.get_exec_path())):
        _become(command, origin)  # This fails as a shell would, and leaves no run to record.
    if options.observe == "all" or (options.policy == "paper" and options.observe is None):
        _keep_alone()
    elif claim := os.environ.get(notes.VARIABLE):
        notes.invite(claim)
        if not options.sets_clocks_at_once:
            notes.let_start(claim)
    supervise(command, options, locate(os.environ, options.out), origin)


def is_gpu_frequency_flag(word: str) -> bool:
    """srun's --gpu-freq, which may be abbreviated. A program's own --gpu-fraction is none."""
    return word.startswith("--gpu-f") and "--gpu-freq".startswith(word.partition("=")[0])


def own_command() -> list[str]:
    """How to start this installation of hpctune."""
    script = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "hpctune")
    return [script] if os.path.isfile(script) else [sys.executable, "-E", "-P", "-m", "hpctune"]
