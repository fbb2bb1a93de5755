"""A user's private folder is never one that another user laid out."""

import os
import socket
import subprocess
import sys

import pytest

from hpctune.hardware import roots as roots_module
from hpctune.hardware.roots import Roots, private_dir, user_dirs
from hpctune.model.errors import HpctuneError
from tests.support.hooked import AS_NOBODY, NOBODY, need_nobody, public_folder


@pytest.fixture
def roots(monkeypatch):
    """The public folders are stand-ins too, and short like the real ones."""
    roots = Roots.from_environ()
    public = roots.run_dir.parent / "p"
    public.mkdir()
    public.chmod(0o1777)
    monkeypatch.setattr(roots_module, "PUBLIC_DIRS", (public,))
    monkeypatch.setattr(roots_module, "MAX_FOLDER_BYTES", len(str(roots.run_dir)) + 20)
    return roots


def test_each_node_of_a_machine_has_its_own(roots, monkeypatch):
    first = private_dir(roots)
    assert first == private_dir(roots) and first.is_relative_to(roots.run_dir)
    assert first.stat().st_mode & 0o777 == first.parent.stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("SLURMD_NODENAME", "../n2")
    assert private_dir(roots) != first and private_dir(roots).parent == first.parent


def test_a_long_run_dir_still_leaves_room_for_a_socket(roots):
    folder = private_dir(roots._replace(run_dir=roots.run_dir / ("x" * 100)))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "agent"))
    assert (folder / "agent").is_socket()


def link_elsewhere(folder):
    (target := folder.with_name("elsewhere")).mkdir(mode=0o700)
    folder.symlink_to(target)


def open_to_all(folder):
    folder.mkdir()
    folder.chmod(0o777)


def owned_by_another(folder):
    folder.mkdir(mode=0o700)
    os.chown(folder, NOBODY, NOBODY)


@pytest.mark.parametrize(
    "lay_out",
    [
        link_elsewhere,
        open_to_all,
        lambda folder: folder.touch(0o700),
        lambda folder: folder.parent.chmod(0o777),  # anyone could swap the folder later
        pytest.param(owned_by_another, marks=pytest.mark.needs("root")),
    ],
)
def test_a_folder_that_others_control_is_passed_over(roots, lay_out):
    first, second = user_dirs(roots, os.geteuid(), lasting=False)
    lay_out(first)
    assert private_dir(roots).parent == second

    private_dir(roots).rmdir()
    second.rmdir()
    lay_out(second)
    with pytest.raises(HpctuneError, match="HPCTUNE_RUN_DIR"):
        private_dir(roots)


@pytest.mark.needs("root", "unshare")
def test_a_rootless_container_has_a_private_folder():
    need_nobody()
    user = AS_NOBODY | {"user": 4321, "group": 4321}
    if subprocess.run(["unshare", "--map-current-user", "true"], **user).returncode:
        pytest.skip("this kernel gives users no namespaces")
    with public_folder() as folder:
        folder.chmod(0o1777)
        code = "from hpctune.hardware.roots import *; print(private_dir(Roots.from_environ()))"
        command = ["unshare", "--map-current-user", sys.executable, "-c", code]
        environ = os.environ | {"HPCTUNE_RUN_DIR": str(folder)}
        assert subprocess.check_output(command, env=environ, text=True, **user).startswith(
            f"{folder}/user-4321/"
        )
