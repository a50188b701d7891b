"""Jobs that no system timer starts, and the daily update."""

import time

import pytest

from tests.driving import eventually

pytestmark = pytest.mark.long
REPOSITORY = r"""
mkdir -p /srv/repo /tmp/p/DEBIAN; cd /srv/repo; control=/tmp/p/DEBIAN/control
for version in 1 2; do
  printf 'Package: patched\nVersion: %s\nArchitecture: all\nMaintainer: a\nDescription: a\n' $version > $control
  dpkg-deb -b /tmp/p $version.deb
  printf '#!/bin/sh\necho upgrading; sleep 12\n' | install /dev/stdin /tmp/p/DEBIAN/postinst  # on apt's own terminal
done
dpkg -i 1.deb
sums() { echo $(sha256sum < $1 | cut -c-64) $(stat -c %s $1); }
set -- $(sums 2.deb); { cat $control; printf 'Filename: ./2.deb\nSHA256: %s\nSize: %s\n' $1 $2; } > Packages
printf 'Origin: lab\nDate: %s\nSHA256:\n %s Packages\n' "$(date -Ru)" "$(sums Packages)" > Release
echo 'deb [trusted=yes] copy:/srv/repo ./' > /etc/apt/sources.list
cat > /etc/apt/apt.conf.d/99lab <<END
APT::Periodic::Update-Package-Lists "1"; APT::Periodic::Unattended-Upgrade "1";
Unattended-Upgrade::Origins-Pattern { "origin=lab"; };
END
rm -f /var/lib/apt/periodic/*
"""


def rounds(vm, count, seconds):
    vm.park()
    eventually(lambda: len(vm.events("parked")) > count, seconds, lambda: vm.api.why(vm.name))
    return vm.events("woke")


def test_a_users_timer_and_an_at_job_wake_it(vm):
    vm.run("systemctl stop anacron.timer anacron")  # Its timer fires at random soon after a boot.
    vm.run("useradd -m ann; loginctl enable-linger ann; until [ -S /run/user/1000/systemd/private ]; do sleep 1; done")
    due = int(time.time()) + 50
    timer = f"systemd-run -q --user -u hers --on-calendar=@{due} --timer-property=AccuracySec=1s touch /tmp/by-timer"
    minute = time.strftime("%H:%M", time.gmtime(due + 100))
    vm.run(
        f"runuser -u ann -- env XDG_RUNTIME_DIR=/run/user/1000 {timer}; echo 'sleep 5; touch /tmp/by-at' | at {minute}"
    )
    first, second = rounds(vm, 2, 300)
    assert ("the timer ann/hers.timer" in first, "the at job 1 " in second) == (True, True)
    assert vm.run("ls /tmp/by-*").split() == ["/tmp/by-at", "/tmp/by-timer"]


def test_an_anacron_job_wakes_it(vm):
    """Debian's timer runs anacron each hour, which is too long to wait for."""
    timer = rf"[Timer]\nOnCalendar=\nOnCalendar=@{int(time.time()) + 50}\nRandomizedDelaySec=0\nAccuracySec=1s\n"
    vm.run(
        "systemctl stop anacron; echo '1 0 lab sleep 5; touch /tmp/anacron' > /etc/anacrontab; "
        f"printf '{timer}' | systemctl edit --stdin --runtime anacron.timer; systemctl restart anacron.timer"
    )
    assert "/etc/anacrontab: sleep 5" in rounds(vm, 1, 200)[0]
    assert vm.run("ls /tmp/anacron")


def test_a_parked_vm_is_patched_in_its_first_turn(vm):
    vm.run(REPOSITORY, timeout=300)
    opens = time.time() + 100
    vm.policy(update_window="-".join(time.strftime("%H:%M", time.localtime(opens + each)) for each in (0, 120)))
    assert "its turn for updates" in rounds(vm, 1, 480)[0]
    assert vm.run("dpkg-query -Wf '${Version}' patched") == "2", vm.run("journalctl -u 'apt-daily*' | tail")
