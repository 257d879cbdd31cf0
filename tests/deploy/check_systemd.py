"""The .deb's units under a running systemd, in a Debian that QEMU emulates with no network."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from containers import PACKAGES, Container, example_of, output

PREPARE = r"""
apt-get install -y -qq --no-install-recommends systemd-sysv dbus libpam-systemd sudo /tmp/*.deb
dpkg --purge gpumemd && userdel gpumemd  # Its dependencies stay.
useradd --create-home --shell /bin/bash user && mv /tmp/*.deb /home/user
echo 'user ALL=NOPASSWD: ALL' >/etc/sudoers.d/user
systemctl enable check

# This kernel finds an NVMe disk with no initrd.
cd /tmp
apt-get download $(apt-cache depends linux-image-cloud-amd64 | awk '/Depends/ { print $2 }')
dpkg-deb --fsys-tarfile linux-*.deb | tar -x -C / --wildcards './boot/vmlinuz-*'
"""

UNIT = """
[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
ExecStart=/under_systemd.sh
StandardOutput=file:/dev/ttyS0

[Install]
WantedBy=graphical.target
"""


@pytest.mark.timeout(1800)
def test_the_manual_makes_services_that_keep_a_model(stack, folder):
    container = Container(stack, "localhost/base", confined=False)
    root = container.root
    shutil.copy(*PACKAGES.glob("gpumemd_*.deb"), root / "tmp")
    shutil.copy(Path(__file__).with_name("under_systemd.sh"), root)
    (root / "etc/systemd/system/check.service").write_text(UNIT)
    container.run("sh", "-ec", PREPARE)
    (root / "home/user/install.sh").write_text(example_of("systemd"))
    (root / "home/user/without_root.sh").write_text(example_of("Without root"))
    (root / "srv/models").mkdir()
    np.save(root / "srv/models/model.npy", np.arange(1024, dtype=np.float32))
    output("mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk", "1G")

    (kernel,) = root.glob("boot/vmlinuz-*")
    machine = f"""qemu-system-x86_64 -m 1G -nographic -no-reboot -nic none -kernel {kernel}
        -drive file={folder}/disk,format=raw,if=none,id=disk -device nvme,drive=disk,serial=1"""
    boot = "root=/dev/nvme0n1 rw rootwait quiet panic=-1 console=ttyS0 systemd.mask=getty.target"
    console = output(*machine.split(), "-append", boot, stdin=subprocess.DEVNULL, timeout=1500)
    assert re.search(r"^All checks have passed", console, re.MULTILINE), console
