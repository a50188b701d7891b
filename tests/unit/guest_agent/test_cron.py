"""Crontabs, and when their jobs next run."""

from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import TZPATH, ZoneInfo

import pytest

from seamless.guest_agent.cron import LEAD_SECONDS, cron_jobs
from seamless.guest_agent.cron_times import CronTimes

NOW = datetime(2025, 1, 15, 10, 20, 30, tzinfo=UTC).timestamp()  # a Wednesday


def write(root: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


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
    write(tmp_path, {"proc/70/comm": "cron\n"})
    assert seconds_by_name(tmp_path) == {
        "/etc/crontab: first --now": 30,
        "/etc/cron.d/app: second": 39 * 60 + 30,
        "/var/spool/cron/crontabs/ann: third": 90,
    }
    assert {due.lead_seconds for due in cron_jobs(NOW, tmp_path)} == {LEAD_SECONDS}
    assert seconds_by_name(tmp_path, NOW + 31)["/etc/crontab: first --now"] == 0


def test_an_empty_directory_of_jobs_is_no_reason_to_wake(tmp_path: Path) -> None:
    crontab = "17 * * * * root cd / && run-parts --report /etc/cron.hourly\n"
    write(tmp_path, {"proc/7/comm": "cron\n", "etc/crontab": crontab, "etc/cron.hourly/.placeholder": ""})
    assert len(cron_jobs(NOW, tmp_path)) == 0
    write(tmp_path, {"etc/cron.hourly/sync": ""})
    assert len(cron_jobs(NOW, tmp_path)) == 1


@pytest.mark.parametrize(("daemon", "second"), [("cron", 30), ("crond", 9 * 3600 + 30)])
def test_time_zones(tmp_path: Path, daemon: str, second: int) -> None:
    write(tmp_path, {"proc/7/comm": daemon, "etc/crontab": "21 19 * * * root a\nCRON_TZ=UTC\n21 19 * * * root b\n"})
    (tmp_path / "usr/share").mkdir(parents=True)
    (tmp_path / "usr/share/zoneinfo").symlink_to(TZPATH[0])
    (tmp_path / "etc/localtime").symlink_to("../usr/share/zoneinfo/Asia/Tokyo")
    assert seconds_by_name(tmp_path) == {"/etc/crontab: a": 30, "/etc/crontab: b": second}
