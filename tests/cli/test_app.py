import subprocess
import sys
from pathlib import Path

import pytest

from hpctune.cli.app import main


def test_no_command_is_cut_short_in_the_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["--help"]) == 0
    commands = capsys.readouterr().out.partition("Commands:")[2]
    assert "epilog" in commands and "..." not in commands


def test_an_error_is_one_line_of_plain_text(capsys):
    assert main(["phases", "a\nb\x1b[2J"]) == 2
    assert capsys.readouterr().err.startswith("hpctune: cannot read a\\nb\\x1b[2J (")


def under_limit(kib, *command):
    return subprocess.run(
        ["sh", "-c", f'ulimit -v {kib}; exec "$@"', "sh", *command],
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("kib", [60_000, 150_000, 250_000])
def test_a_memory_limit_gets_one_line(kib):
    done = under_limit(kib, "hpctune", "usage", Path(__file__).parents[1] / "formats/ledger-1")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "ulimit -v" in done.stderr


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("os.write(2, b'std::bad_alloc\\n'); os.abort()", 2, "ulimit -v"),
        ("os._exit(1)", 2, "ulimit -v"),
        ("bytearray(1 << 40)", 2, "ulimit -v"),
        ("os.write(2, b'a warning\\n'); return 1", 1, "a warning"),
        ("1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_only_what_a_memory_limit_can_cause_is_blamed_on_it(body, status, said):
    code = f"import os\nfrom hpctune.cli.memory_limit import guarded\ndef work(): {body}\n"
    done = under_limit(4_000_000, sys.executable, "-c", code + "exit(guarded(work, may_fork=True))")
    assert done.returncode == status and said in done.stderr and "bad_alloc" not in done.stderr


@pytest.mark.parametrize(("command", "threads"), [("doctor", "None"), ("restore", "None"), ("phases", "1")])
def test_a_memory_limit_leaves_a_swept_program_its_threads(command, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    code = "import os\nfrom hpctune.cli import app\n"
    code += "app._run = lambda _: print(os.getenv('OMP_NUM_THREADS')) or 0\n"
    done = under_limit(4_000_000, sys.executable, "-c", f"{code}app.main([{command!r}])")
    assert done.stdout == f"{threads}\n"


def test_the_help_shows_no_python_types(capsys):
    assert main(["report", "--help"]) == 0
    assert "list[" not in capsys.readouterr().out
