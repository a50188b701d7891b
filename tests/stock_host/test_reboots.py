"""A host that reboots, changes its kernel and loses its power, in order, with a parked VM on it."""

import contextlib
import gzip
import re
import socket

import pytest

from seamless.lab.clients import Login
from seamless.linux.programs import run
from tests.driving import eventually
from tests.stock_host.image import GUEST_ADDRESS, INTERFACE
from tests.stock_host.machine import SLOW_SECONDS
from tests.stock_host.operating import package

pytestmark = [pytest.mark.long, pytest.mark.timeout(3 * SLOW_SECONDS)]
BOOT = "cat /proc/sys/kernel/random/boot_id"
SAVED = "/var/lib/libvirt/qemu/save"
MAPS = "/proc/$(cat /run/libvirt/qemu/web1.pid)/maps"
SET_ASIDE = "memmap=768M!4G"
OUTCOMES = ("kept", "resumed", "memory_lost")
# The network is routed, so that a client outside the host can outlive its reboot.
ROUTED = """
virsh net-define /dev/stdin; nft flush ruleset; iptables -F
printf 'net.ipv4.ip_forward=1\\nnet.ipv4.conf.all.proxy_arp=1\\n' > /etc/sysctl.d/routed.conf; sysctl -q --system
mkdir -p /etc/systemd/system/seamless.service.d /var/log/journal
printf '[Service]\\nEnvironment=SEAMLESS_FAULTS=/run/faults\\n' > /etc/systemd/system/seamless.service.d/faults.conf
"""
KEXEC = """
import ctypes, glob, os
kernel, initrd = (os.open(each, os.O_RDONLY) for each in (*glob.glob("/boot/vmlinuz-*"), "/boot/lab.img"))
words = open("/proc/cmdline", "rb").read().strip() + b" after.kexec\\0"
assert ctypes.CDLL(None).syscall(320, kernel, initrd, ctypes.c_ulong(len(words)), words, ctypes.c_ulong(0)) == 0
"""


def await_boot(stock, after):
    stock.hang_up()
    eventually(lambda: stock.succeeds(f"test $({BOOT}) != {after}"), SLOW_SECONDS, stock.console)
    eventually(lambda: stock.succeeds("sleep 3; systemctl is-active seamless"), SLOW_SECONDS, stock.console)


def reboot(stock, how="reboot"):
    boot = stock.run(BOOT)
    stock.run(f"systemd-run --on-active=2 systemctl {how}")
    await_boot(stock, boot)


def outcome(operator):
    """What `events` says has become of the VM in the host's last boot."""
    since = float(operator.run("awk '/^btime/ {print $2}' /proc/stat"))
    found = eventually(lambda: [kind for kind, _ in operator.events(since) if kind in OUTCOMES], 600, operator.events)
    assert len(found) == 1
    return found[0]


def await_layout(operator):
    laid_out = "sleep 2; grep -qs /ram /var/lib/seamless/saved/*/ties.json"
    eventually(lambda: operator.host.succeeds(laid_out), 600, operator.events)


def is_mapped_from_a_file(operator, permissions):
    areas = re.findall(r"(\w+)-(\w+) (\S+) \S+ \S+ (\d+)", operator.run(f"cat {MAPS}"))
    return any(
        int(end, 16) - int(start, 16) == 512 << 20 and each == permissions and int(inode)
        for start, end, each, inode in areas
    )


def test_the_host_is_set_up(operator):
    network = operator.run("virsh net-dumpxml --inactive default")
    operator.run(
        ROUTED, re.sub(r"(?s)<forward[^>]*/>|<forward.*</forward>", "<forward mode='open'/>", network).encode()
    )
    operator.run("virsh update-device web1 /dev/stdin --live --config", re.sub("<filterref.*", "", INTERFACE).encode())
    operator.run(f"DEBIAN_FRONTEND=noninteractive apt -y install {operator.send(package('seamless'))}")
    operator.run("seamless setup --swap 2G --docker; seamless agent install web1")
    operator.run("seamless policy web1 --set update_window=off --set hold_deadline=30s")
    assert "upgrade web1 --prepare" in operator.run("seamless doctor web1")


def test_a_login_from_outside_outlasts_the_hosts_reboot(operator, stock):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    stock.monitor(f"hostfwd_add net tcp:127.0.0.1:{port}-{GUEST_ADDRESS}:22")
    with contextlib.closing(Login("web1", *stock.ssh[1:], "-Snone", f"-p{port}", client=("env",))) as login:
        shell = login.run(f"echo $$ $({BOOT})")
        assert "copy" in [each["mode"] for each in operator.park()["gateways"]]
        reboot(stock)
        found = outcome(operator), operator.run("virsh domstate web1")
        assert found == ("kept", "shut off"), operator.run("seamless why web1; seamless status web1")
        assert "enable" in operator.run("virsh dominfo web1 | grep ^Autostart:")
        assert " 0% packet loss" in operator.run(f"ping -c3 -W20 {GUEST_ADDRESS}")
        await_layout(operator)
        operator.stays_parked(5)
        assert login.run(f"echo $$ $({BOOT})") == shell
        assert is_mapped_from_a_file(operator, "rw-p")
    operator.settle()
    assert abs(int(operator.in_guest("date +%s")) - int(operator.run("date +%s"))) < 20


def test_a_vm_moves_to_a_new_qemu_under_apparmor(operator):
    login, qemu = operator.login(), "/usr/bin/qemu-system-x86_64"
    shell = login.run("echo $$")
    print(operator.run("seamless upgrade web1 --prepare --copy"))
    operator.run(f"cp -p {qemu} {qemu}.new; mv {qemu}.new {qemu}")
    assert operator.status()["outdated"]
    print(operator.run("seamless upgrade --all"))
    assert (operator.status()["outdated"], is_mapped_from_a_file(operator, "rw-s")) == (False, True)
    assert login.run("echo $$") == shell
    operator.run("seamless policy web1 --set copies=off")


def cut_power(operator, point, command, words=""):
    stock = operator.host
    if point:
        again = f"until {command}; do sleep 1; done"  # A guest that still boots cannot be parked.
        operator.run(f"mkdir -p /run/faults; echo 9999 > /run/faults/{point}; systemd-run sh -c '{again}'")
        eventually(lambda: stock.succeeds(f"sleep 1; test ! -e /run/faults/{point}"), SLOW_SECONDS, operator.events)
    stock.stop()
    stock.more_words = words
    stock.start()
    await_boot(stock, "none")
    return outcome(operator)


PARK = "seamless park web1 --strategy disk"


@pytest.mark.parametrize("point", ["", "park.save.after", "disk.restored"])
def test_a_power_cut_leaves_a_saved_vm_whole(operator, point):
    boot = operator.in_guest(BOOT)
    operator.run("virsh autostart --disable web1; sync")
    command = PARK if point == "park.save.after" else "seamless wake web1"
    if command != PARK:
        operator.park("disk")
        await_layout(operator)
    # The journal may lose the beginning of a wake, in which the VM had not yet run.
    wanted = {"": {"kept"}, "park.save.after": {"resumed"}, "disk.restored": {"kept", "resumed"}}[point]
    assert cut_power(operator, point, command, SET_ASIDE) in wanted
    operator.run("seamless wake web1")
    assert operator.in_guest(BOOT) == boot
    operator.settle()


def test_a_new_kernel_finds_the_vm_in_memory_that_was_set_aside(operator, stock):
    run("mkfs.ext4", "-q", "-b4096", "-m0", "-O^has_journal", empty := stock.folder / "ext4", "760M")  # It has no mkfs.
    operator.run("gunzip > /dev/pmem0", gzip.compress(empty.read_bytes()))
    unit = "/etc/systemd/system/var-lib-libvirt-qemu-save.mount"
    text = f"[Unit]\nBefore=libvirtd.service\n[Mount]\nWhat=/dev/pmem0\nWhere={SAVED}\nOptions=dax\n"
    boot = operator.in_guest(BOOT)
    operator.run(f"cat > {unit}", f"{text}[Install]\nWantedBy=local-fs.target\n".encode())
    operator.run(f"systemctl enable --now {unit}")
    operator.park("ram")
    operator.run("python3", KEXEC.encode())
    reboot(stock, "kexec")
    assert "after.kexec" in operator.run("cat /proc/cmdline")
    assert (outcome(operator), operator.run(f"findmnt -no SOURCE -T {SAVED}/web1.save")) == ("kept", "/dev/pmem0")
    assert operator.in_guest(BOOT) == boot
    operator.settle()
    operator.run(f"systemctl disable --now {unit}; sync")


@pytest.mark.parametrize(
    ("point", "command"),
    [
        ("wake.restored", f"{PARK} && seamless wake web1"),
        ("park.save.before", PARK),
        ("park.unplug.after", "seamless upgrade web1"),
    ],
)
def test_after_any_other_power_cut_the_vm_boots_afresh(operator, point, command):
    """Its guest is not waited for, and is kept off the network so that it does not turn the park round."""
    operator.run("virsh domif-setlink web1 52:54:00:5e:01:01 down --config; sync")
    assert cut_power(operator, point, command) == "memory_lost"
    assert operator.run(f"virsh domstate web1; ls {SAVED}") == "shut off"
    operator.run("virsh start web1")
    leftovers = "find /var/lib/seamless/saved -mindepth 2; find /var/lib/libvirt/qemu/ram -path '*/seamless/*'"
    eventually(lambda: not operator.run(f"sleep 2; {leftovers}"), 120, lambda: operator.run(leftovers))
