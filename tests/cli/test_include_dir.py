from pathlib import Path

from hpctune.cli.app import main


def test_the_folder_holds_the_header_and_the_module(capsys):
    assert main(["--include-dir"]) == 0
    folder = Path(capsys.readouterr().out.strip())
    assert (folder / "hpctune.h").is_file() and (folder / "hpctune.f90").is_file()
