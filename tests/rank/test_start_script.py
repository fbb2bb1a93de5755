"""The start script leaves a job as it would be bare: in any environment, by any route, under any shell."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from hpctune.config.run_options import RunOptions, flag_name
from tests.support.jobs import compile_c, run

pytestmark = pytest.mark.needs("gcc", "dash", "bash", "busybox")

ROOT = Path(__file__).parents[2]
SHELLS = ["own", "dash", "bash", "busybox"]  # "own" is the one that the script's first line names
ROUTES = ["follower", "disabled", "no Python", "Python"]
SLURM = {"SLURM_JOB_ID": "42", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
# Stands in for a wrapper that takes followers.
LEADER = (
    '#!/bin/sh\n[ "$1" = -I ] && exit\nmkdir -p "$_HPCTUNE_CLAIM.notes/go"; echo "$_HPCTUNE_CLAIM"; read _\n'
)

# Names that mean something to a shell, to Python, to the script's tools, or to the script itself.
NAMES = """
    BASH BASHPID BASH_ARGV0 BASH_COMMAND BASH_ENV BASH_SUBSHELL BASH_VERSION CDPATH COLUMNS COMP_WORDBREAKS
    DIRSTACK ENV EPOCHSECONDS EUID EXECIGNORE FUNCNAME FUNCNEST GLOBIGNORE GREP_OPTIONS GROUPS HISTCMD HOME
    HOSTNAME HOSTTYPE IFS LANG LD_LIBRARY_PATH LINENO MAIL OLDPWD OPTARG OPTERR OSTYPE PIPESTATUS
    POSIXLY_CORRECT PPID PS1 PS2 PS4 PWD PYTHONHOME PYTHONINSPECT PYTHONPATH RANDOM REPLY SECONDS SHELL
    SRANDOM TERM TMOUT TMPDIR TZ UID _ a.b 1x é claim count hpctune_key hpctune_python key program rank turn
""".split()  # noqa: SIM905
TEXTS = st.sampled_from(["", "1", "-1", "a b", "it's", '"$x`', "*", "\n", "é\udcff", "\\", "--", "-n", "a=b"])
FUNCTIONS = st.sampled_from(["echo", "read", "printf", "command", "true", "sleep", "grep", "module", "plan"])
OPTIONS = st.sampled_from(["allexport", "xtrace", "errexit", "nounset", "noclobber", "noglob", "pipefail"])
VARIABLES = st.one_of(
    st.tuples(st.sampled_from(NAMES), TEXTS),
    FUNCTIONS.map(lambda name: (f"BASH_FUNC_{name}%%", "() { exit 9\n}")),
    st.lists(OPTIONS, min_size=1).map(lambda options: ("SHELLOPTS", ":".join(options))),
    st.tuples(st.sampled_from(["OPTIND", "SHLVL"]), st.sampled_from(["1", "7"])),
    st.just(("PATH", "/nowhere")),
)
FLAGS = st.lists(st.sampled_from(["--seed 1", "--see 2", "--case=--", "--no-virtual-node", "--slurm-c"]))
SIGNALS = st.sets(st.sampled_from([signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGHUP]))


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """Named as a launcher that hpctune leaves alone, so that its Python starts it with no agent."""
    program = compile_c(Path(__file__).with_name("show.c"), tmp_path_factory.mktemp("show"))
    return str(program.rename(program.with_name("aprun")))


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """An installation for each route."""
    found = {}
    for route in ROUTES:
        folder = tmp_path_factory.mktemp("bin")
        found[route] = shutil.copy(ROOT / "bin/hpctune", folder)
        (folder / "leader").write_text(LEADER)
        (folder / "leader").chmod(0o755)
        python = {"follower": folder / "leader", "Python": sys.executable}.get(route, "/bin/false")
        main = (ROOT / "bin/hpctune-main").read_text()
        (folder / "hpctune-main").write_text(main.replace("#!python", f"#!{python}"))
    return found


def started(shell, script, *arguments):
    if shell == "own":
        return {"args": [script, *arguments]}
    return {"executable": shutil.which(shell), "args": ["sh", script, *arguments]}


def rank(number):
    return SLURM | {"SLURM_PROCID": str(number), "SLURM_LOCALID": str(number)}


@contextlib.contextmanager
def leader(script, arguments, environment):
    """Gives its claim."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([script, *arguments], env=environment, text=True, **pipes) as process:
        claim = Path(process.stdout.readline().strip())
        assert claim.is_symlink()
        try:
            yield claim
        finally:
            shutil.rmtree(claim.parent, ignore_errors=True)


def assert_as_if_bare(scripts, shell, route, flags, command, variables, prepare=None):
    script, arguments = scripts[route], ["run", "--quiet", *flags, *command]
    private = {name: os.environ[name] for name in ("PATH", "XDG_CONFIG_HOME", "HPCTUNE_SITE_CONFIG")}
    environment = private | variables | rank(1) | ({"HPCTUNE_DISABLE": "1"} if route == "disabled" else {})
    options = {"env": environment, "preexec_fn": prepare, "capture_output": True, "stdin": subprocess.DEVNULL}
    bare = subprocess.run(command, **options)
    with leader(script, arguments, private | rank(0)) if route == "follower" else contextlib.nullcontext():
        wrapped = subprocess.run(**started(shell, script, *arguments), **options)
    differences = set(wrapped.stdout.split(b"\0")) ^ set(bare.stdout.split(b"\0"))
    assert (differences, wrapped.returncode) == (set(), 7)
    return wrapped.stderr.decode()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shell", SHELLS)
@settings(
    max_examples=int(os.environ.get("HPCTUNE_TESTS_EXAMPLES", 5)),
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
@given(
    variables=st.lists(VARIABLES, min_size=8, max_size=40).map(dict),
    flags=FLAGS,
    separator=st.sampled_from([[], ["--"]]),
    arguments=st.lists(TEXTS),
    ignored=SIGNALS,
    may_write=st.booleans(),
)
@example({"SHELLOPTS": "allexport:xtrace", "BASH_FUNC_echo%%": "() { exit 9\n}"}, [], [], [], set(), False)
def test_the_job_gets_what_it_would_get_bare(
    scripts, show, shell, route, variables, flags, separator, arguments, ignored, may_write
):
    def prepare():
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        if not may_write:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    flags = [*" ".join(flags).split(), *separator]
    errors = assert_as_if_bare(scripts, shell, route, flags, [show, *arguments], variables, prepare)
    notice = "hpctune: its Python, /bin/false, does not start here. The job runs untuned.\n"
    assert errors == (notice if route == "no Python" else "")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "variables",
    [
        {"OPTIND": ""},
        {"OPTIND": "x", "FUNCNEST": "1"},
        {"SHELLOPTS": "noexec:onecmd:verbose", "BASHOPTS": "extdebug"},
    ],
)
def test_what_stops_other_shells_before_their_first_line_stops_no_job(scripts, show, route, variables):
    errors = assert_as_if_bare(scripts, "own", route, [], [show], variables)
    assert len(errors.splitlines()) == (route == "no Python")


@pytest.mark.parametrize("shell", SHELLS)
def test_a_command_too_long_for_python_runs_untuned(scripts, show, shell):
    def limit_stack():
        resource.setrlimit(resource.RLIMIT_STACK, (2 << 20, 2 << 20))  # a quarter is for the command

    variables = {f"MODULE_{number}": "x" * 50_000 for number in range(4)}
    errors = assert_as_if_bare(
        scripts, shell, "Python", [], [show, *["y" * 1000] * 250], variables, limit_stack
    )
    assert errors == "hpctune: the command and its environment are too long for it. The job runs untuned.\n"


def test_the_script_knows_which_flags_take_a_value(scripts, show):
    for name, default in zip(RunOptions.__struct_fields__, RunOptions.__struct_defaults__, strict=True):
        flags = [flag_name(name)] if isinstance(default, bool) else [flag_name(name), "value"]
        assert_as_if_bare(scripts, "own", "disabled", flags, [show], {})


def test_with_no_python_and_no_program_it_says_so(scripts):
    result = run(scripts["no Python"], "run", "--seed", "1")
    assert (result.stdout, result.returncode) == ("", 2)
    assert "does not start here" in result.stderr


@pytest.mark.parametrize("left", ["an empty file", "a folder", "a dead rank's link"])
def test_a_claim_that_was_left_behind_is_taken_over(scripts, left):
    script, arguments, environment = scripts["follower"], ["run", "true"], os.environ | rank(0)
    with leader(script, arguments, environment) as claim:
        dead = os.readlink(claim)
    Path(f"{claim}.notes/go").mkdir(parents=True)
    {"an empty file": claim.touch, "a folder": claim.mkdir}.get(left, lambda: claim.symlink_to(dead))()
    with leader(script, arguments, os.environ | rank(1)) as taken:
        assert taken == claim and os.readlink(claim) != dead


@pytest.fixture
def shimmed(tmp_path, show, monkeypatch):
    """Runs `srun` through its shim, with a launcher that shows what it was given."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real").mkdir()
    shutil.copy(show, tmp_path / "real/srun")
    shutil.copy(show, tmp_path / "app")
    path = f"{ROOT}/slurm/shims:{tmp_path}/real:{os.environ['PATH']}"

    def launch(*words, **variables):
        shown = run("srun", *words, env=os.environ | {"PATH": path} | variables, timeout=30)
        assert (shown.returncode, shown.stderr) == (7, "")
        return shown.stdout.split("\0")

    return launch


def test_a_shim_reads_no_input_file(shimmed):
    with open("mesh.bin", "wb") as mesh:
        mesh.truncate(300 << 20)
    os.chmod("mesh.bin", 0o755)
    assert "argument 5 run" in shimmed("--input", "mesh.bin", "./app")
    assert {"argument 1 --job-name=mesh.bin", "argument 3 run"} <= set(shimmed("./mesh.bin"))


@pytest.mark.parametrize(
    "line", ["hostname", "--pty ./app", "bash", "./missing", "--bcast ./app", "./launches"]
)
def test_a_launch_that_a_shim_leaves_alone_is_as_it_was_typed(shimmed, line):
    Path("launches").write_text("#!/bin/sh\nmpirun ./app\n")
    Path("launches").chmod(0o755)
    odd = {"OPTIND": "", "SHELLOPTS": "xtrace", "BASH_FUNC_module%%": "() { :\n}", "hpctune_key": "mine"}
    shown = shimmed(*line.split(), **odd)
    assert [item.split(" ", 2)[2] for item in shown if item.startswith("argument ")] == line.split()
    variables = dict(item[9:].split("=", 1) for item in shown if item.startswith("variable "))
    assert variables == os.environ | odd | {"PATH": variables["PATH"]}
