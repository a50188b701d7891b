"""Run the stock host in QEMU. Its one link to this machine is an SSH port on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess

from seamless.lab import images, layout
from seamless.lab.guests import accelerator
from seamless.linux.programs import ProgramFailed, run
from tests.driving import eventually
from tests.stock_host import image

SLOW_SECONDS = 1800  # Only a hang takes this long, even with a guest inside an emulated host.


class StockHost:
    def __init__(self, folder, built):
        self.folder, self._built, self._root = folder, built, built / "root"
        self.disk, self.process = folder / "disk.qcow2", None
        self.more_words = ""  # for its kernel
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        (folder / "known_hosts").write_text("* " + layout.SSH_HOST_KEY.with_suffix(".pub").read_text())
        (folder / "ssh_config").write_text(
            f"HostName 127.0.0.1\nPort {self._port}\nUser root\nIdentityFile {layout.SSH_KEY}\nBatchMode yes\n"
            f"UserKnownHostsFile {folder}/known_hosts\nUpdateHostKeys no\nConnectTimeout 120\nCiphers aes128-ctr\n"
            f"ControlMaster auto\nControlPath {folder}/ssh\nControlPersist {SLOW_SECONDS}\n"
        )
        self.ssh = ("ssh", "-F", str(folder / "ssh_config"))

    def hardware(self):
        (kernel,) = self._root.glob("boot/vmlinuz-*")
        processor = ("kvm", "-cpu", "host") if accelerator() == "KVM" else ("tcg", "-cpu", "max,la57=off")
        words = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off"
        words = f"{words} {self.more_words}".strip()
        return (
            *("-machine", "q35", "-m", "3072", "-accel", *processor, "-nodefaults", "-display", "none"),
            *("-kernel", kernel, "-initrd", self._root / "boot/lab.img", "-append", words),
            *("-device", "virtio-blk-pci,drive=disk", "-device", "virtio-net-pci,netdev=net,romfile="),
            *("-device", "virtio-rng-pci"),
        )

    def start(self, *options):
        """Debian 12's QEMU emulates too little for a KVM host, so this is the host's own, through its own loader."""
        libraries = self._root / "usr/lib/x86_64-linux-gnu"
        command = (
            *(libraries / "ld-linux-x86-64.so.2", "--library-path", libraries),
            *(self._root / "usr/bin/qemu-system-x86_64", *self.hardware()),
            *("-L", self._root / "usr/share/qemu", "-L", self._root / "usr/share/seabios"),
            *("-drive", f"id=disk,if=none,cache=unsafe,file={self.disk}"),
            *("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self._port}-10.0.2.15:22"),
            *("-serial", f"file:{self.folder}/console", "-qmp", f"unix:{self.folder}/qmp,server,nowait", *options),
        )
        self.process = subprocess.Popen(command, env={"QEMU_MODULE_DIR": libraries / "qemu"})
        eventually(lambda: self.process.poll() is not None or self.succeeds("true"), SLOW_SECONDS, self.console)
        assert self.process.poll() is None, self.console()

    def stop(self):
        self.hang_up()
        if self.process:
            self.process.kill()
            self.process.wait()

    def hang_up(self):
        subprocess.run([*self.ssh, "-Oexit", "stock"], capture_output=True)

    def console(self):
        return (self.folder / "console").read_text(errors="replace")[-3000:]

    def monitor(self, line):
        with socket.socket(socket.AF_UNIX) as link, link.makefile("rw") as stream:
            link.connect(str(self.folder / "qmp"))
            human = {"execute": "human-monitor-command", "arguments": {"command-line": line}}
            for request in ({"execute": "qmp_capabilities"}, human):
                print(json.dumps(request), file=stream, flush=True)
                answer = next(each for each in map(json.loads, stream) if {"return", "error"} & set(each))
        assert answer == {"return": ""}, answer

    def run(self, script, stdin=b""):
        return run(*self.ssh, "stock", f"set -e; {script}", stdin=stdin, timeout=SLOW_SECONDS).strip()

    def succeeds(self, script):
        with contextlib.suppress(ProgramFailed):
            self.run(script)
            return True
        return False

    def await_guest(self):
        booted = f"ssh -oBatchMode=yes {image.GUEST_ADDRESS} 'systemctl is-system-running --wait; true'"
        eventually(lambda: self.succeeds(f"sleep 10; {booted}"), SLOW_SECONDS, self._guest_console)

    def _guest_console(self):
        return self.run("tail -n 40 /var/log/libvirt/qemu/web1*.log")

    def _boot_with_guest(self, folder):
        run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", self._built / "disk.raw", self.disk)
        try:
            self.start()
            self.run("systemctl is-system-running --wait || systemctl --failed; apt-get update")
            self.run(f'virsh net-update default add ip-dhcp-host "{image.LEASE}" --config')
            self.run("virsh net-autostart default; virsh net-start default")
            self.run("virsh define /dev/stdin; virsh autostart web1; virsh start web1", image.GUEST.encode())
            self.await_guest()
            self.run(f"ssh {image.GUEST_ADDRESS} install -D /dev/null /var/lib/systemd/linger/root")
            self.hang_up()
            self.monitor("savevm booted")
        finally:
            self.stop()
        shutil.move(self.disk, folder)

    def resume(self):
        """From the moment at which the host and its guest had booted, the first time."""
        recipe = (self.hardware(), image.GUEST, image.LEASE, (self._built / "complete").stat().st_mtime)
        booted = images.cached("stock-booted", recipe, self._boot_with_guest, print, "Booting the host and its guest")
        shutil.copy(booted / self.disk.name, self.disk)
        self.start("-loadvm", "booted")
