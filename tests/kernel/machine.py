"""Boots Debian's Linux under QEMU with the test driver. The guest reads this machine's files."""

import compileall
import contextlib
import json
import lzma
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TREE = Path(__file__).parents[2]
TOOLS = ("qemu-system-x86_64", "busybox", "cpio", "make", "gcc")
# A kernel has some of them built in, and each kernel needs another order.
MODULES = """
    virtio virtio_ring virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci netfs fscache 9pnet 9pnet_virtio
    9p overlay intel-uncore-frequency-common cpufreq_userspace
""".split()  # noqa: SIM905
# A busy host can fail the check of the timer.
BOOT_OPTIONS = (
    "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cpufreq.default_governor=performance"
)
INIT = """#!/busybox sh
/busybox mkdir /bin /host /changes /node
/busybox --install -s /bin
for pass in 1 2 3; do for module in /modules/*; do insmod $module 2>/dev/null && rm $module; done; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes && mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /node
cd /node
mount -t proc proc proc && mount -t sysfs sys sys && mount -t devtmpfs dev dev
mkdir dev/shm dev/pts && mount -t tmpfs tmpfs dev/shm && mount -t devpts pts dev/pts
mount -t tmpfs -o mode=755 tmpfs run && mount -t tmpfs tmpfs var/tmp && ln -s /proc/self/fd dev/fd
ip link set lo up && hostname localhost
ip address add 127.0.0.2/8 dev lo # with no address but the first, getaddrinfo gives Slurm none
stty -F dev/ttyS1 raw -echo
export PATH={bin}:/usr/bin:/usr/sbin PYTHONPATH={tree} HOME=/root
exec /bin/switch_root /node {python} -m tests.kernel.guest <dev/ttyS1 >dev/ttyS1
"""


def releases():
    """Those whose headers are installed, oldest first."""
    found = [
        path.name.removeprefix("linux-headers-") for path in Path("/usr/src").glob("linux-headers-*-amd64")
    ]
    return sorted(found, key=lambda name: list(map(int, re.findall(r"\d+", name))))


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def _kernel_files(release):
    """The folder that holds `boot` and the modules: the machine's own, or an unpacked package."""
    if Path(f"/boot/vmlinuz-{release}").exists():
        return Path("/")
    kept = Path.home() / f".cache/hpctune-tests/{release}"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=kept.parent))
        _run("apt-get", "download", f"linux-image-{release}", cwd=draft)
        _run("dpkg", "-x", *draft.glob("*.deb"), draft)
        draft.rename(kept)
    return kept


def _initrd(release, files, folder):
    driver = shutil.copytree(Path(__file__).with_name("driver"), folder / "driver")
    _run("make", "-C", f"/usr/src/linux-headers-{release}", f"M={driver}", "modules")
    homes = (files / "lib/modules" / release, files / "usr/lib/modules" / release)
    shipped = {path.name.partition(".")[0]: path for home in homes for path in home.glob("kernel/**/*.ko*")}
    (modules := folder / "root/modules").mkdir(parents=True)
    for number, path in enumerate([*filter(None, map(shipped.get, MODULES)), driver / "test_node.ko"]):
        code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        (modules / f"{number:02}.ko").write_bytes(code)
    shutil.copy(shutil.which("busybox"), folder / "root")
    script = INIT.format(bin=Path(sys.executable).parent, tree=TREE, python=sys.executable)
    (folder / "root/init").write_text(script)
    (folder / "root/init").chmod(0o755)
    _run("sh", "-c", "find . | cpio -o -H newc >../initrd", cwd=folder / "root")
    return folder / "initrd"


class Machine:
    def __init__(self, qemu, console):
        self._qemu, self._console = qemu, console

    def call(self, function, *arguments):
        """Runs a function of a module of the tests in the guest, as root. Values travel as JSON."""
        self._qemu.stdin.write(json.dumps([function.__module__, function.__name__, arguments]) + "\n")
        self._qemu.stdin.flush()
        return self.answer()

    def answer(self):
        line = self._qemu.stdout.readline()
        assert line, f"the guest has stopped:\n{self._console.read_text(errors='replace')[-4000:]}"
        failure, result = json.loads(line)
        assert not failure, failure
        return result


@contextlib.contextmanager
def booted(release, parallel):
    """`parallel` CPUs are quick enough for whole jobs under Slurm. But in QEMU 7.2 one of them may, rarely,
    run stale code while Linux patches itself, which ends the boot with `Oops: int3`.
    """
    compileall.compile_dir(TREE / "hpctune", quiet=2)  # emulation makes that twenty times slower
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), _kernel_files(release)
        command = [
            *("qemu-system-x86_64", "-cpu", "max", "-smp", "2", "-m", "3G", "-nodefaults"),
            *("-accel", "tcg,thread=multi" if parallel else "tcg,thread=single"),
            *("-display", "none", "-no-reboot", "-serial", f"file:{folder}/console", "-serial", "stdio"),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
            *("-kernel", files / f"boot/vmlinuz-{release}", "-initrd", _initrd(release, files, folder)),
            *("-append", BOOT_OPTIONS),
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as qemu:
            try:
                machine = Machine(qemu, folder / "console")
                assert machine.answer() == release
                yield machine
            finally:
                qemu.kill()
