"""In these lines, @ stands where the wrapper must go."""

import contextlib
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from hpctune.model.errors import HpctuneError
from hpctune.slurm.launchers import find_as_launcher, wrap_ranks

WRAPPER = ["/x/hpctune", "run", "--out", "/my runs", "--"]


def check(line):
    bare = shlex.split(line.replace("@ ", ""))
    wrapped = shlex.split(line.replace("@", shlex.join(WRAPPER)))
    assert wrap_ranks(bare, WRAPPER) == wrapped
    assert wrap_ranks(wrapped, WRAPPER) == wrapped


def refusal(line):
    with pytest.raises(HpctuneError, match=r"\[OPTIONS\] hpctune run -- PROGRAM") as caught:
        wrap_ranks(shlex.split(line), WRAPPER)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        "srun @ ./app",
        "/usr/bin/srun -N4 -n 8 --mpi=pmix @ ./app -n 3 --multi-prog '' 'a b'",
        "srun -ln4 -lun 4 -K1 -K -I @ app",
        "srun --part debug --ntasks-per-n 4 --time 5 --excl=x --cpu_bind cores @ app",
        "srun --exclusive --pty --nice --kill-on-bad-exit @ app 5",
        "srun -J srun -o hpctune --comment -- -- @ -app",
        "srun --plugin-option=1 -n 2 @ app",
        "srun -n1 @ ocean -v : -n 2 --mem 1G @ air",
        "srun -n1 : -n2 @ air",
        "srun -n2 @ bash -c 'srun --help'",
        "orterun -np 4 --mca btl self,tcp -mca a b -x A=1 -x B --bind-to core @ app -np 3",
        "mpirun.openmpi --map-by ppr:2:node --report-bindings -H a,b -tune f --oversubscribe @ app",
        "prterun --prtemca a b --display=map -n 1 @ a : -n 2 -x A @ b 1 : -n 1 @ c",
        "mpiexec.hydra -genv A 1 -genv B=2 -env C 3 -env=D 4 -env=E=5 -n=2 -ppn 1 -l @ app",
        "mpiexec.mpich -f hosts -bind-to core -n 1 @ a : -n 2 -env A 1 @ b",
        "mpiexec.hydra -s all -perhost 2 -genvall @ app",
        "mpirun -n 2 @ app",
        "env -u srun A=1 time -f %e nice -n 5 timeout -k 1 60 srun -n2 @ app",
        "/usr/bin/time -v nohup stdbuf -o L taskset -c 0-3 numactl -m 0 chrt -b 0 mpiexec -n 2 @ app",
        "srun --help",
        "mpirun --version",
        "srun -n",
    ],
)
def test_the_wrapper_goes_before_each_program(install, line):
    check(line)


@pytest.mark.parametrize(
    "line",
    ["./app srun", "env A=1 ./app mpirun -n 2", "time", "env -u srun app", "srunner a", "sh", "bash -c"],
)
def test_other_commands_are_no_launch_lines(install, line):
    assert wrap_ranks(shlex.split(line), WRAPPER) is None


def test_only_the_bare_programs_of_a_line_are_wrapped(install):
    first = ["mpirun", "-n", "1", "env", "A=1", "hpctune", "run", "--", "a", ":", "-n", "1"]
    assert wrap_ranks([*first, "b"], WRAPPER) == [*first, *WRAPPER, "b"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("srun --multi-prog ranks.conf", "in a file"),
        ("srun --multi ranks.conf", "in a file"),
        ("srun --bcast=/tmp/app app", "would copy hpctune"),
        ("srun --container-image=ubuntu app", "container"),
        ("orterun --app apps", "in a file"),
        ("orterun -s app", "would copy hpctune"),
        ("orterun --path /opt app", "where the program is"),
        ("mpiexec.hydra -configfile apps", "in a file"),
        ("sbatch job.sh", "sbatch stands before it"),
        ("salloc -N2 srun app", "salloc stands before it"),
        ("aprun -n 2 app", "does not know its options"),
    ],
)
def test_a_line_that_cannot_be_rewritten_says_why(install, line, reason):
    assert reason in refusal(line)


def test_a_colon_in_the_wrapper_would_split_the_line(install):
    with pytest.raises(HpctuneError, match="lone colon"):
        wrap_ranks(["srun", "app"], ["hpctune", "run", "--out", ":", "--"])


@pytest.fixture
def programs(install):
    for name in ("bin/app", "bin/test", "app", "libVT.so"):
        install(name)
    install("input").chmod(0o644)


@pytest.mark.parametrize(
    "line",
    [
        "srun --plugin @ app input",
        "srun --plugin -n 2 @ app 100",
        "srun --plugin 3 -n 2 @ ./app",
        "mpiexec.hydra -trace libVT.so @ ./app",
        "mpiexec.hydra -trace @ ./app input",
        "mpiexec.hydra -n 2 -check_mpi /opt/libVTmc.so.1 -l @ ./app",
        "mpiexec.hydra -tune input -n 2 @ ./app",
        "prterun --dvm file:dvm.uri -n 2 @ ./app",
        "prterun --dvm 'prte-n1-7.0;tcp://n1:5' @ ./app",
        "prterun --display-topo 0 @ ./app",
        "orterun --display-topo @ ./app 5 -s",
    ],
)
def test_an_option_of_doubtful_length_is_passed_where_only_one_word_can_be_the_program(programs, line):
    check(line)


@pytest.mark.parametrize(
    "line",
    [
        "srun --plugin value app",
        "srun --plugin test -n 4 app",
        "srun --plugin test /local/to/nodes/app",
        "srun --plugin ./missing",
        "orterun --new-option -x app test",
        "orterun --new-option 1 test app",
        "prterun --dvm system app",
    ],
)
def test_two_words_that_could_be_the_program_leave_the_line_alone(programs, line):
    assert "could be the program" in refusal(line)


@pytest.mark.parametrize("line", ["orterun --verbose high app", "orterun --timeout app water", "srun -l 4 x"])
def test_a_launcher_that_has_changed_an_option_leaves_the_line_alone(programs, line):
    assert "is not found as one" in refusal(line)


def test_a_refusal_by_one_possible_make_is_not_overruled_by_the_other(programs):
    assert "in a file" in refusal("mpiexec --app test")
    assert "would copy hpctune" in refusal("prterun --preload-bin app")


VALUES = st.sampled_from(["4", "-x", "-n", "-v", "test", "input", "value", "libVT.so", "a:b", "./missing"])


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["orterun", "mpiexec.hydra", "mpiexec"]),
    st.lists(st.just(["-n", "2"]) | st.lists(VALUES, max_size=2).map(["--new"].__add__), max_size=3),
    st.sampled_from(["app", "./app", "remote", "/remote/app"]),
    st.lists(VALUES, max_size=3),
)
def test_whatever_an_unknown_option_takes_the_wrapper_is_never_misplaced(
    programs, launcher, options, program, arguments
):
    start = [launcher, *(word for option in options for word in option)]
    with contextlib.suppress(HpctuneError):
        assert wrap_ranks([*start, program, *arguments], ["W"]) == [*start, "W", program, *arguments]


def test_a_program_is_looked_for_on_the_path_and_then_in_the_working_directory(install):
    assert find_as_launcher(["a.out", "x"]) == ["a.out", "x"]
    install("a.out")
    assert find_as_launcher(["a.out", "x"]) == ["./a.out", "x"]
    install("bin/a.out")
    assert find_as_launcher(["a.out", "x"]) == ["a.out", "x"]


def test_mpiexec_is_read_as_what_it_links_to(install):
    install("bin/mpiexec", link_to=install("mpich/mpiexec.hydra"))
    install("other/mpiexec", link_to=install("ompi/orterun"))
    check("mpiexec -s 0 @ app")
    assert "would copy hpctune" in refusal("env PATH=other mpiexec -s app")


def test_intels_mpirun_is_known_by_its_neighbour(install):
    install("bin/mpirun", "#!/bin/sh\nmpiexec.hydra $*")
    install("bin/mpiexec.hydra")
    check("mpirun -genv A 1 -n 2 @ app")


def test_an_mpiexec_of_unknown_make_is_rewritten_only_where_the_makes_agree(install):
    install("bin/app")
    check("mpiexec -genv A 1 -n 2 @ app")
    assert "would copy hpctune" in refusal("mpiexec -s 0 app")
    assert "could be the program" in refusal("mpiexec -genv app 1 --new b")


def test_pals_is_rewritten_only_when_it_copies_no_program(install):
    install("bin/mpiexec", link_to=install("pals/1.3/bin/mpiexec"))
    check("mpiexec -n 8 --ppn 4 -d 8 --cpu-bind depth --env A=1 --no-transfer @ app")
    assert "--no-transfer" in refusal("mpiexec -n 8 app")


@pytest.mark.parametrize(
    "code",
    [
        "srun -n2 @ ./app",
        'cd "my dir" && A=1 exec srun -n "$N" @ "$HOME/app" $ARGS >log 2>&1 </dev/null; echo done',
        "module load x\nif true; then time mpirun -n 1 @ a : \\\n -n 2 @ 'b c' | tee log; fi # srun x",
        "2>errors srun > out -n 2 @ app",
        "(OMP_NUM_THREADS=$T srun -n $N --mem=$M @ app) &",
        "mpirun --version; mpirun @ app; sbatch next.sh",
    ],
)
@pytest.mark.parametrize("shell", ["sh -c", "nice /bin/bash --norc -o pipefail -euc"])
def test_inline_shell_code_is_rewritten_in_place(install, shell, code):
    bare, wrapped = (
        [*shell.split(), code.replace("@ ", new), "name"] for new in ("", f"{shlex.join(WRAPPER)} ")
    )
    assert wrap_ranks(bare, WRAPPER) == wrapped
    assert wrap_ranks(wrapped, WRAPPER) == wrapped


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("srun a; srun b", "more than once"),
        ("for n in 1 2; do srun a; done", "more than once"),
        ("cat <<END\nsrun a\nEND", "more than once"),
        ("srun $FLAGS a", "'$FLAGS'"),
        ('srun "$@"', "only the shell knows"),
        ('srun "$OPTION" a', "only the shell knows"),
        ("srun --multi-prog f", "in a file"),
    ],
)
def test_inline_shell_code_that_hides_the_line_is_refused(install, code, reason):
    assert reason in refusal(f"sh -c {shlex.quote(code)}")


@pytest.mark.parametrize(
    "code",
    [
        "./app",
        "echo srun a",
        "echo 'x; srun a'",
        "app # ; srun a",
        "command -v srun",
        "case $1 in srun) app;; esac",
    ],
)
def test_shell_code_that_only_names_a_launcher_launches_nothing(install, code):
    assert wrap_ranks(["sh", "-c", code], WRAPPER) is None


@pytest.mark.parametrize("line", ["./job.sh", "bash -e job.sh", "env A=1 ./job.sh x"])
def test_a_script_file_is_never_rewritten(install, line):
    install("job.sh", "#!/usr/bin/env bash\n# run with srun\nexec ./app\n")
    assert wrap_ranks(line.split(), WRAPPER) is None
    install("job.sh", "#!/usr/bin/env bash\r\nset -e\r\n  srun -n 2 ./app\r\n")
    assert "job.sh'" in refusal(line)
    install("job.sh", "#!/bin/sh\nsrun -n 2 hpctune run -- ./app\n")
    assert wrap_ranks(line.split(), WRAPPER) == line.split()


def test_a_script_in_another_language_is_a_program(install):
    install("job.py", "#!/usr/bin/python3\nsrun = 1\n")
    assert wrap_ranks(["./job.py"], WRAPPER) is None


WORDS = st.sampled_from(
    [
        "srun",
        "mpirun",
        "orterun",
        "mpiexec.hydra",
        "env",
        "timeout",
        "sh",
        "-c",
        "-n",
        "-",
        "--",
        ":",
        "A=1",
        "",
    ]
) | st.sampled_from(["--mca", "-genv", "-env=", "--n", "-D", "--chdir=", "-lK", "--unknown", "app", "/", "4"])
TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=8)


@settings(max_examples=400)
@given(st.lists(WORDS, max_size=2), st.lists(WORDS | TEXT, max_size=8))
@example(["srun"], ["--unknown", "x" * 5000])
def test_any_line_keeps_its_words_or_is_refused(start, rest):
    command = start + rest
    try:
        result = wrap_ranks(list(command), ["\0"])
    except HpctuneError as error:
        assert "hpctune run -- PROGRAM" in str(error)
    else:
        if result is not None and "sh" not in command:
            assert [word for word in result if word != "\0"] == command


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*" \n\\'\"$;&|()<>`#:*=", " ", " srun ", "-n", "app", "2"]), max_size=14))
@example([" srun ", "-n", " ", "2", " ", "app"])
def test_any_shell_code_keeps_its_text_and_launches_nothing_unwrapped_or_is_refused(pieces):
    code = "".join(pieces)
    try:
        result = wrap_ranks(["sh", "-c", code], ["W"]) or ["sh", "-c", code]
    except HpctuneError as error:
        assert "hpctune run -- PROGRAM" in str(error) and "srun" in code and code != " srun -n 2 app"
        return
    assert result[2].replace("W ", "") == code
    with tempfile.TemporaryDirectory() as folder:  # a real shell says what the code launches
        Path(folder, "srun").write_text(f'#!/bin/sh\necho "$*" >>{folder}/.launched\n')
        Path(folder, "srun").chmod(0o755)
        Path(folder, ".launched").touch()
        subprocess.run(
            ["/bin/sh", *result[1:]], cwd=folder, env={"PATH": folder}, input=b"", capture_output=True
        )
        launched = Path(folder, ".launched").read_text()
    assert "W " in launched or "app" not in launched


INSIDE = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "outer"}


@pytest.mark.parametrize(
    ("environ", "line"),
    [
        ({}, "srun +--job-name=app +W ./app -J x"),
        ({}, "nice srun +--job-name=app -n2 -- +W /opt/app"),
        ({}, "srun +--job-name=a -n1 +W a : +--job-name=b -n2 +W b"),
        ({}, "srun +--job-name=b -n1 : +--job-name=b -n2 +W b"),
        ({}, "srun -lJx +W app"),
        ({}, "srun --job-n x +W a : +W b"),
        ({}, "env SLURM_JOB_NAME=x srun +W app"),
        ({}, "mpirun -n 2 +W app"),
        ({"SLURM_JOB_NAME": "mine"}, "srun +W app"),
        (INSIDE, "srun +--job-name=app +/usr/bin/env +SLURM_JOB_NAME=outer +W app"),
        (INSIDE, "srun -J x +W app"),
        (INSIDE, "srun -o %x-%t.out +W app"),
        (INSIDE | {"SRUN_ERROR": "%x.err"}, "srun +W app"),
    ],
)
def test_srun_keeps_the_name_that_it_would_have_given(install, environ, line):
    """A plus marks the words that are added."""
    bare = [word for word in line.split() if not word.startswith("+")]
    wrapped = line.replace("+", "")
    assert wrap_ranks(bare, ["W"], environ) == wrapped.split()
    assert wrap_ranks(["sh", "-c", " ".join(bare)], ["W"], environ) == ["sh", "-c", wrapped]


def test_no_name_is_given_where_it_might_be_wrong_or_stop_the_job(install):
    assert wrap_ranks(["env", "SLURM_JOB_NAME=x", "sh", "-c", "srun app"], ["W"], {})[-1] == "srun W app"
    assert wrap_ranks(["srun", "app"], ["/a=b/W"], INSIDE) == ["srun", "/a=b/W", "app"]
