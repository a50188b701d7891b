"""Crontabs, and when their jobs next run."""

from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import TZPATH, ZoneInfo

import pytest

from seamless.guest_agent.cron import LEAD_SECONDS, cron_jobs
from seamless.guest_agent.cron_times import CronTimes
from seamless.guest_agent.other_jobs import anacron_jobs, at_jobs
from seamless.protocol.idle import Due

NOW = datetime(2025, 1, 15, 10, 20, 30, tzinfo=UTC).timestamp()  # a Wednesday


def write(root: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def daemon(name: str, caught: str = "10003") -> dict[str, str]:
    return {"proc/1/comm": "systemd\n", "proc/7/comm": f"{name}\n", "proc/7/status": f"PPid:\t1\nSigCgt:\t{caught}\n"}


def seconds_by_name(root: Path, now: float = NOW) -> dict[str, float]:
    return {due.name: due.in_seconds for due in cron_jobs(now, root)}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("* * * * *", "2025-01-15 10:21"),
        ("*/15 * * * *", "2025-01-15 10:30"),
        ("5,10-20/5 9-10 * * *", "2025-01-16 09:05"),
        ("0 0 * * 7", "2025-01-19 00:00"),
        ("0 0 * * Fri-Sun", "2025-01-17 00:00"),
        ("0 0 1 MAR *", "2025-03-01 00:00"),
        ("0 0 20 * fri", "2025-01-17 00:00"),  # either day
        ("0 0 */2 * sat", "2025-01-25 00:00"),  # both, because of the star
        ("0 0 29 2 *", "2028-02-29 00:00"),
        ("40~50 * * * *", "2025-01-15 10:40"),
        ("~ * * * *", "2025-01-15 10:24"),  # Cron makes up for the minutes in between.
        ("5~22/10 * * * *", "2025-01-15 10:21"),
        ("0 0 31 2 *", None),
    ],
)
def test_next_run(fields: str, expected: str | None) -> None:
    moment = CronTimes.parse(fields.split()).next_after(NOW, UTC)
    assert (moment and f"{datetime.fromtimestamp(moment, UTC):%F %R}") == expected


@pytest.mark.parametrize("fields", ["60 * * * *", "*/0 * * * *", "* * 0 * *", "* * * foo *", "1, * * * *", "* * *"])
def test_bad_fields(fields: str) -> None:
    with pytest.raises(ValueError):
        CronTimes.parse(fields.split())


@pytest.mark.parametrize(
    ("fields", "now", "expected"),
    [
        ("30 2 * * *", "2025-03-30T01:00+01:00", "2025-03-30T03:00+02:00"),
        ("30 2 * * *", "2025-10-26T02:45+02:00", "2025-10-27T02:30+01:00"),
        ("30 * * * *", "2025-10-26T02:45+02:00", "2025-10-26T02:30+01:00"),
        ("*/10 * * * *", "2025-10-26T02:45+02:00", "2025-10-26T02:50+02:00"),
    ],
)
def test_summer_time(fields: str, now: str, expected: str) -> None:
    moment = CronTimes.parse(fields.split()).next_after(
        datetime.fromisoformat(now).timestamp(), ZoneInfo("Europe/Paris")
    )
    assert moment == datetime.fromisoformat(expected).timestamp()


def test_all_crontabs_are_read_if_cron_runs(tmp_path: Path) -> None:
    write(
        tmp_path,
        {
            "proc/1/comm": "systemd\n",
            "etc/crontab": "SHELL=/bin/sh\n# 1 * * * * root no\n\n21 10\t* * *\troot\tfirst --now\n",
            "etc/cron.d/app": "@reboot root no\n99 * * * * root no\n  @hourly www second\n",
            "etc/cron.d/app.dpkg-old": "* * * * * root no\n",
            "var/spool/cron/crontabs/ann": "22 10 * * * third\n* * * * *\n",
        },
    )
    assert seconds_by_name(tmp_path) == {}
    write(tmp_path, daemon("cron"))
    assert seconds_by_name(tmp_path) == {
        "/etc/crontab: first --now": 30,
        "/etc/cron.d/app: second": 39 * 60 + 30,
        "/var/spool/cron/crontabs/ann: third": 90,
    }
    assert {due.lead_seconds for due in cron_jobs(NOW, tmp_path)} == {0}
    write(tmp_path, daemon("cron", caught="3"))
    assert {due.lead_seconds for due in cron_jobs(NOW, tmp_path)} == {LEAD_SECONDS}
    assert seconds_by_name(tmp_path, NOW + 31)["/etc/crontab: first --now"] == 0


def test_a_changed_crontab_and_a_cron_that_stops_or_starts_anew_are_seen(tmp_path: Path) -> None:
    write(tmp_path, {**daemon("cron"), "etc/crontab": "21 10 * * * root a\n"})
    assert seconds_by_name(tmp_path) == {"/etc/crontab: a": 30}
    write(tmp_path, {"proc/7/comm": "another\n", "etc/crontab": "22 10 * * * root a\n"})
    assert seconds_by_name(tmp_path) == {}
    write(tmp_path, {"proc/8/comm": "cron\n", "proc/8/status": daemon("cron")["proc/7/status"]})
    assert seconds_by_name(tmp_path) == {"/etc/crontab: a": 90}


def test_an_empty_directory_of_jobs_is_no_reason_to_wake(tmp_path: Path) -> None:
    crontab = "17 * * * * root cd / && run-parts --report /etc/cron.hourly\n"
    write(tmp_path, {**daemon("cron"), "etc/crontab": crontab, "etc/cron.hourly/.placeholder": ""})
    assert len(cron_jobs(NOW, tmp_path)) == 0
    write(tmp_path, {"etc/cron.hourly/sync": ""})
    assert len(cron_jobs(NOW, tmp_path)) == 1


@pytest.mark.parametrize(("name", "second"), [("cron", 30), ("crond", 9 * 3600 + 30)])
def test_time_zones(tmp_path: Path, name: str, second: int) -> None:
    write(tmp_path, {**daemon(name), "etc/crontab": "21 19 * * * root a\nCRON_TZ=UTC\n21 19 * * * root b\n"})
    (tmp_path / "usr/share").mkdir(parents=True)
    (tmp_path / "usr/share/zoneinfo").symlink_to(TZPATH[0])
    (tmp_path / "etc/localtime").symlink_to("../usr/share/zoneinfo/Asia/Tokyo")
    assert seconds_by_name(tmp_path) == {"/etc/crontab: a": 30, "/etc/crontab: b": second}


@pytest.mark.parametrize(("name", "seconds"), [("crond", [210, 90]), ("cron", [86400 - 270, 86400 - 570])])
def test_cronies_random_delay_is_looked_for_until_its_end(tmp_path: Path, name: str, seconds: list[int]) -> None:
    write(tmp_path, {**daemon(name), "etc/crontab": "RANDOM_DELAY=11\n16 10 * * * root a\n11 10 * * * root b\n"})
    assert list(seconds_by_name(tmp_path).values()) == seconds


@pytest.mark.parametrize(
    ("command", "unless"),
    [
        (r"test -x /usr/bin/certbot -a \! -d /run/systemd/system && certbot -q renew", "run/systemd/system/x"),
        ("test -e /run/systemd/system || /sbin/scrub", "run/systemd/system/x"),
        ("[ -x /bin/clean ] && if [ ! -d /run/systemd/system ]; then /bin/clean; fi", "run/systemd/system/x"),
        ("test -x /usr/sbin/anacron || weekly", "usr/sbin/anacron"),
    ],
)
def test_a_line_that_leaves_its_work_to_another_wakes_nothing(tmp_path: Path, command: str, unless: str) -> None:
    write(tmp_path, {**daemon("cron"), "etc/crontab": f"0 * * * * root {command}\n"})
    assert len(cron_jobs(NOW, tmp_path)) == 1
    write(tmp_path, {unless: ""})
    (tmp_path / unless).chmod(0o755)
    assert cron_jobs(NOW, tmp_path) == []


def test_a_line_that_runs_only_under_systemd_does(tmp_path: Path) -> None:
    crontab = "0 * * * * root [ ! -d /run/systemd/system ] || job\n"
    write(tmp_path, {**daemon("cron"), "etc/crontab": crontab, "run/systemd/system/x": ""})
    assert len(cron_jobs(NOW, tmp_path)) == 1


def test_at_jobs_are_due_until_they_start(tmp_path: Path) -> None:
    name = f"var/spool/cron/atjobs/a0001a{int(NOW + 90) // 60:08x}"
    write(tmp_path, {**daemon("atd"), name: "", "var/spool/cron/atjobs/.SEQ": ""})
    assert list(at_jobs(NOW, tmp_path)) == []  # `at` is still writing it.
    (tmp_path / name).chmod(0o700)
    assert list(at_jobs(NOW, tmp_path)) == [Due("at", "26", 90)]
    (tmp_path / name.replace("/a0", "/=0")).hardlink_to(tmp_path / name)
    assert list(at_jobs(NOW, tmp_path)) == []


def test_anacrons_jobs_are_due_when_their_day_has_come_and_anacron_is_run(tmp_path: Path) -> None:
    table = (
        "SHELL=/bin/sh\n1 5 daily backup\n7 10 weekly report\n@monthly 15 new fresh\n1 5 e run-parts /etc/cron.daily\n"
    )
    stamps = {"var/spool/anacron/daily": "20250114\n", "var/spool/anacron/weekly": "20250109\n"}
    write(tmp_path, {"etc/anacrontab": table, **stamps})
    assert list(anacron_jobs(NOW, [], tmp_path)) == []
    due = anacron_jobs(NOW, [Due("timer", "anacron.timer", 600)], tmp_path)
    assert {each.name.removeprefix("/etc/anacrontab: "): each.in_seconds for each in due} == {
        "backup": 600,
        "report": 13 * 3600 + 39 * 60 + 30,
        "fresh": 600,
    }
