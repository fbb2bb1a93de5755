"""The options of `hpctune run`. Parsed without typer, whose import would delay every rank."""

import contextlib
import getopt
import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hpctune import config
from hpctune.model.errors import HpctuneError

Megahertz = Annotated[int, Meta(ge=100, le=10_000)]
Share = Annotated[float, Meta(ge=0, le=1)]


def _about(metavar: str, description: str) -> Meta:
    return Meta(title=metavar, description=description)


class RunOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The one table behind the flags, the variables, the files' keys, `--help` and the man page."""

    out: Annotated[
        str | None,
        _about("DIR", "Where the results go. By default hpctune-JOB.STEP in the working directory."),
    ] = None
    runs_dir: Annotated[
        str | None, _about("DIR", "Puts run folders under DIR/USER, in place of the working directory.")
    ] = None
    quiet: Annotated[bool, _about("", "Print no summary when the job ends.")] = False
    min_runtime: Annotated[
        Annotated[float, Meta(ge=0, le=3600)],
        _about("SECONDS", "A shorter run leaves no folder, and prints nothing."),
    ] = 0.0
    slurm_comment: Annotated[bool, _about("", "Add the summary to the job's comment in Slurm.")] = False
    policy: Annotated[
        Literal["guarded", "per-step", "paper", "static", "monitor"],
        _about(
            "NAME",
            "How clocks are chosen. 'guarded' learns the best ones within --max-slowdown. 'per-step' learns "
            "from one srun to the next, and needs no set-up by the site. 'paper' is the published "
            "Q-learning method, which keeps no bound. 'static' sets the clocks that you give. "
            "'monitor' only measures.",
        ),
    ] = "guarded"
    max_slowdown: Annotated[
        Annotated[float, Meta(ge=0, le=100)],
        _about("PERCENT", "How much longer the whole job may take, learning included."),
    ] = 5.0
    power_cap: Annotated[
        Annotated[float, Meta(gt=0, le=100_000)] | None,
        _about(
            "WATTS",
            "Holds each node's mean power under this, and runs as fast as that allows. The power includes "
            "--power-offset. --max-slowdown then does not apply.",
        ),
    ] = None
    progress: Annotated[
        str | None,
        _about(
            "REGEX",
            "Counts work from the lines that the job prints. A group in the pattern is the running total, "
            "as in 'step (\\d+)'. With no group, each matching line is one step.",
        ),
    ] = None
    progress_file: Annotated[
        str | None,
        _about("PATH", "The file that --progress reads. By default the job's output, where that is a file."),
    ] = None
    objective: Annotated[
        Literal["energy", "edp", "ed2p"],
        _about("NAME", "What to minimise: energy, edp (energy × time) or ed2p (energy × time²)."),
    ] = "energy"
    restart: Annotated[
        Literal["discard", "continue", "reuse"],
        _about(
            "MODE",
            "Whether to start from what earlier runs learned ('continue') or afresh ('discard'). "
            "'reuse' is like 'continue', but sends --policy paper back to its starting clocks.",
        ),
    ] = "continue"
    case: Annotated[
        str | None,
        _about(
            "NAME",
            "A name for this input. Runs with the same name share what they learn. "
            "By default hpctune recognises an input by itself.",
        ),
    ] = None
    tune: Annotated[
        str,
        _about(
            "AXIS,...",
            "The clocks to tune: any of core, uncore (the CPU's caches and memory controllers) and gpu. "
            "By default all that the site allows.",
        ),
    ] = ""
    observe: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | Literal["all"] | None,
        _about(
            "N|all",
            "How many ranks of a node are sampled at a time. By default 2, or all with --policy paper.",
        ),
    ] = None
    sampler: Annotated[
        Literal["auto", "perf", "proc", "ptrace"],
        _about(
            "NAME",
            "auto takes perf where perf events are allowed, and otherwise proc, which sees only Python "
            "functions and marks. ptrace sees all functions, but stops threads, which can cut their reads "
            "and writes short and so lose data.",
        ),
    ] = "auto"
    sample_rate: Annotated[
        Annotated[float, Meta(ge=1, le=1000)] | None,
        _about(
            "HZ", "Stack samples a second. By default 50 at first, and fewer once the main loops are known."
        ),
    ] = None
    power_rate: Annotated[
        Annotated[float, Meta(ge=0.1, le=100)] | None,
        _about(
            "HZ",
            "Power samples a second in the log. By default 10 at first, and after a minute 2, or 1 if tuned.",
        ),
    ] = None
    power_offset: Annotated[
        Annotated[float, Meta(ge=0, le=100_000)] | None,
        _about(
            "WATTS",
            "The power of the parts that no meter covers, such as fans. It counts in every saving. "
            "By default it is measured against a whole-node meter, or else estimated.",
        ),
    ] = None
    core_mhz: Annotated[
        Megahertz | None, _about("MHZ", "The cores' clock for --policy static, or where paper starts.")
    ] = None
    uncore_mhz: Annotated[
        Megahertz | None, _about("MHZ", "The uncore's clock for --policy static, or where paper starts.")
    ] = None
    gpu_mhz: Annotated[
        Megahertz | None, _about("MHZ", "The GPUs' clock for --policy static, or where paper starts.")
    ] = None
    tuning_model: Annotated[
        str | None,
        _about("FILE", "Clocks for each region, for --policy static. `hpctune learned export` writes it."),
    ] = None
    alpha: Annotated[Share, _about("RATE", "The learning rate of --policy paper.")] = 0.1
    gamma: Annotated[Share, _about("FACTOR", "The discount factor of --policy paper.")] = 0.5
    epsilon: Annotated[Share, _about("SHARE", "The share of random moves under --policy paper.")] = 0.25
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**32)] | None, _about("N", "Seed for the policy's random choices.")
    ] = None
    virtual_node: Annotated[
        bool, _about("", "Run on a modelled node. All power and energy figures are then simulated.")
    ] = False
    virtual_gpu: Annotated[
        bool, _about("", "Run on a modelled node with GPUs, as if the program did all its work on them.")
    ] = False
    virtual_profile: Annotated[
        str,
        _about(
            "PATTERN=SHARE,...",
            "How memory-bound functions are on the virtual node, from 0 to 1, as in 'Pair*=0.2,*fft*=0.8'.",
        ),
    ] = ""

    @property
    def sets_clocks_at_once(self) -> bool:
        """Given frequencies apply from the start. Anything else waits to know which program runs."""
        return self.policy == "static" and bool(
            self.core_mhz or self.uncore_mhz or self.gpu_mhz or self.tuning_model
        )


_SWITCHES = [name for name, kind in RunOptions.__annotations__.items() if kind.__origin__ is bool]


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def split_arguments(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags' checked values, and the job's command. `help` is among the values if it was asked."""
    switches = ["help", *(flag_name(prefix + name)[2:] for name in _SWITCHES for prefix in ("", "no_"))]
    valued = [flag_name(name)[2:] + "=" for name in RunOptions.__struct_fields__ if name not in _SWITCHES]
    try:
        pairs, command = getopt.getopt(arguments, "h", switches + valued)
    except getopt.GetoptError as error:
        raise HpctuneError(f"{error}: see `hpctune run --help`, and put `--` before the program.") from None
    values: dict[str, Any] = {}
    for flag, text in pairs:
        if flag in ("-h", "--help"):
            return {"help": True}, []
        name = config.option_name(flag[2:])
        if name.removeprefix("no_") in _SWITCHES:
            values[name.removeprefix("no_")] = name in _SWITCHES
        else:
            values[name] = _checked(name, text, flag)
    if not command:
        raise HpctuneError("no program given: write `hpctune run -- ./app ARGUMENTS`.")
    return values, command


def resolve(flags: dict[str, Any]) -> RunOptions:
    """Flags beat variables, which beat the files."""
    partition = config.partition_of(os.environ)
    for path in (config.site_file(), config.user_file()):
        check_file(path, partition)
    stored = config.file_options("run", partition)
    values = dict(flags)
    for name in RunOptions.__struct_fields__:
        variable = config.variable_name(name)
        if name in values:
            continue
        if os.environ.get(variable):
            values[name] = _checked(name, os.environ[variable], variable)
        elif name in stored:
            values[name] = _checked(name, stored[name], f"{flag_name(name)[2:]} in the configuration file")
    for name in ("out", "runs_dir", "tuning_model", "progress_file"):
        if values.get(name):
            values[name] = os.path.abspath(os.path.expanduser(values[name]))
    if "progress_file" in flags and not values.get("progress"):
        raise HpctuneError("--progress-file needs a pattern too, as in --progress 'step (\\d+)'.")
    if values.get("virtual_gpu"):
        values["virtual_node"] = True
    return RunOptions(**values)


def check_file(path: Path, partition: str) -> None:
    """Raises with the first mistyped key that a job in this partition would meet."""
    table = config.read_table(path, "run")
    config.check_keys(table.values, RunOptions.__struct_fields__, f"[run] in {path}")
    own = table.partitions.get(partition, {})
    config.check_keys(own, RunOptions.__struct_fields__, f"[run.partition.{partition}] in {path}")


def left_to_the_partition(flags: dict[str, Any]) -> set[str]:
    """Outside a job the partition is not known yet, so the ranks must look these options up themselves."""
    if config.partition_of(os.environ):
        return set()
    tables = (config.read_table(path, "run") for path in (config.site_file(), config.user_file()))
    names = {name for table in tables for own in table.partitions.values() for name in own}
    return {name for name in names if name not in flags and not os.environ.get(config.variable_name(name))}


def as_flags(options: RunOptions, without: Collection[str] = ()) -> list[str]:
    """Flags that give these options on a node with another environment and other files."""
    flags = []
    for name, value in msgspec.structs.asdict(options).items():
        if name in without or value in (None, ""):
            continue
        if name in _SWITCHES:
            flags.append(flag_name(name if value else f"no_{name}"))
        else:
            flags.append(f"{flag_name(name)}={value}")
    return flags


def _checked(name: str, value: Any, source: str) -> Any:
    annotation = RunOptions.__annotations__[name]
    if name in ("tune", "virtual_profile") and isinstance(value, list):  # A TOML file may give a list.
        value = ",".join(map(str, value))
    if name == "virtual_profile":
        from hpctune.config.virtual_profile import Profile

        Profile(str(value))
    if name == "progress":
        from hpctune.config.progress_pattern import check_pattern

        check_pattern(str(value), source)
    if name == "policy":
        value = str(value).replace("_", "-")
    if annotation.__origin__ in (str, str | None):
        return str(value)
    plain = value
    if isinstance(value, str):
        plain = value.strip().lower().removesuffix("%")
        plain = {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(plain, plain)
        with contextlib.suppress(ValueError):
            plain = int(plain) if plain.isdecimal() else float(plain)
    try:
        return msgspec.convert(plain, annotation, strict=False)
    except msgspec.ValidationError as error:
        advice = annotation.__metadata__[-1].description
        raise HpctuneError(f"{source} cannot be {value!r} ({error}). {advice}") from None
