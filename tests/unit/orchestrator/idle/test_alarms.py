"""When a parked VM is woken without any traffic."""

import time
from datetime import UTC, datetime

import pytest

from seamless.config.file import Config
from seamless.orchestrator.idle.alarms import Alarm, next_wake
from seamless.protocol.idle import Due, Schedule

BACKUP = Due("timer", "backup.timer", 600)
APT = Due("timer", "apt-daily.timer", 100)
LEASE = Due("dhcp", "eth0 192.0.2.10", 1800)
HOURLY = Due("cron", "/etc/crontab: cd / && run-parts --report /etc/cron.hourly", 100, 65)
REPORT = Due("cron", "/etc/cron.d/report: send\n", 300, 65)


def alarm(*due, now=datetime(2030, 1, 15, 12), **overrides):
    return next_wake(Schedule(due), Config().for_vm("vm1", overrides), now)


def test_housekeeping_wakes_nothing():
    assert alarm(APT, HOURLY) is None


def test_the_earliest_counted_work_wakes_the_vm_ahead_of_time():
    assert alarm(APT, LEASE, BACKUP) == Alarm(599, "the timer backup.timer is due")
    assert alarm(BACKUP, REPORT) == Alarm(234, "the cron job /etc/cron.d/report: send\\n is due")
    assert alarm(BACKUP, wake_lead="1h").in_seconds == 0


def test_which_timers_count_is_configurable():
    assert alarm(APT, BACKUP, wake_for="apt-*").in_seconds == 99
    assert alarm(APT, BACKUP, skip_timers="backup").in_seconds == 99
    assert alarm(APT, BACKUP, skip_timers="@housekeeping,backup.timer") is None
    assert alarm(REPORT, BACKUP, skip_timers="*", wake_for="backup.timer").in_seconds == 599


@pytest.mark.parametrize(
    ("due", "pattern"),
    [
        (BACKUP, "backup.service"),
        (Due("timer", "nightly.timer", 600, unit="backup.service"), "backup.service"),
        (Due("timer", "ann/backup.timer", 600), "backup"),
        (Due("timer", "ann/backup.timer", 600), "ann/*"),
    ],
)
def test_a_timer_goes_by_its_service_and_without_its_user(due, pattern):
    assert alarm(due, APT, skip_timers="*", wake_for=pattern).in_seconds == 599
    assert alarm(due, skip_timers=pattern) is None


def test_a_vm_on_disk_is_woken_sooner():
    assert alarm(BACKUP, strategy="disk").in_seconds == 569


@pytest.mark.parametrize(
    ("hours", "in_hours"),
    [
        ("Mon-Fri 08:00-18:00", 20),
        ("Mon,Thu 08:00-18:00", 44),
        ("sat-mon 00:00-24:00", 84),
        ("Tuesday 11:00-13:00", 167),
    ],
)
def test_awake_hours_on_some_days(hours, in_hours):
    assert alarm(awake_hours=hours, update_window="off").in_seconds == in_hours * 3600  # from noon on a Tuesday


def test_a_dhcp_lease_always_counts():
    assert alarm(LEASE, skip_timers="*") == Alarm(1799, "the renewal of the DHCP lease on eth0 192.0.2.10 is due")


def test_the_longest_park():
    assert alarm(BACKUP, max_park="90s") == Alarm(90, "it has been parked for its max_park of 1m30s", for_work=False)


def test_rounds_do_not_start_it_anew():
    assert (
        next_wake(Schedule(()), Config().for_vm("vm1", {"max_park": "2h"}), datetime.now(), "", 5400).in_seconds == 1800
    )


def test_awake_hours_that_have_begun_next_begin_tomorrow():
    assert alarm(awake_hours="09:00-17:00,20:00-21:00") == Alarm(8 * 3600, "its awake hours, 20:00-21:00, begin", False)
    assert alarm(awake_hours="09:00-17:00").in_seconds == 21 * 3600


@pytest.fixture
def central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def test_awake_hours_follow_the_hosts_summer_time(central_europe):
    assert alarm(now=datetime(2030, 3, 30, 20, tzinfo=UTC), awake_hours="09:00-17:00").in_seconds == 11 * 3600
