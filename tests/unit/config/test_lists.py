"""Lists and ranges of hours as people type them."""

import pytest

from seamless.config.doubts import doubts
from seamless.config.file import Config, describe, load_config
from seamless.config.values import ProbeReply
from seamless.protocol.errors import Refused

CUT = "/etc/cron.d/report: cut -d, -f1,2 /srv/a.csv"


def loaded(tmp_path, text):
    (tmp_path / "seamless.toml").write_text(text)
    return load_config(tmp_path / "seamless.toml")


@pytest.mark.parametrize("match", ['"web1, web2"', '"web1,web2"', '["web1", "web2"]', '["web1, web2"]', '"web[1,2]"'])
def test_match_takes_several_names(tmp_path, match):
    config = loaded(tmp_path, f'[[vm]]\nmatch = {match}\nidle_after = "1h"')
    assert [config.for_vm(name, {}).idle_after_seconds for name in ("web1", "web2", "web3")] == [3600, 3600, None]


def test_a_name_that_really_has_a_comma_still_matches(tmp_path):
    assert loaded(tmp_path, '[[vm]]\nmatch = "a,b"\nidle_after = "1h"').for_vm("a,b", {}).idle_after_seconds == 3600


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("sink_servers", "off", ()),
        ("sink_servers", '["Off"]', ()),
        ("skip_timers", "off", ()),
        ("skip_timers", CUT.replace(", ", ","), (CUT.replace(", ", ","),)),
        ("skip_timers", f'["{CUT}", "backup"]', (CUT, "backup")),
        ("skip_timers", "/etc/cron.d/a: *, backup", ("/etc/cron.d/a: *", "backup")),
        (
            "skip_timers",
            "/etc/cron.d/a: x,/etc/cron.d/b: y,z.timer",
            ("/etc/cron.d/a: x", "/etc/cron.d/b: y", "z.timer"),
        ),
        ("wake_for", "/etc/cron.d/a: x, /var/spool/cron/*", ("/etc/cron.d/a: x", "/var/spool/cron/*")),
        ("wake_for", "[a,b]*, c", ("[a,b]*", "c")),
        ("probe_replies", '80:200:{"a":1,"b":2}', (ProbeReply(80, 200, '{"a":1,"b":2}'),)),
        (
            "probe_replies",
            "22, 80:200:ok, fine, 81:204",
            (ProbeReply(22), ProbeReply(80, 200, "ok, fine"), ProbeReply(81, 204)),
        ),
        ("probe_replies", '["80:200:ok", "22"]', (ProbeReply(80, 200, "ok"), ProbeReply(22))),
    ],
)
def test_a_comma_within_an_item_stays_there_and_is_shown_so_that_it_reads_back(key, text, expected):
    settings = Config().for_vm("vm1", {key: text})
    assert getattr(settings, key) == expected
    assert Config().for_vm("vm1", describe(settings)) == settings


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("probe_replies", "80:200:1,000", "could be part of the body or another port; write a list"),
        ("skip_timers", "/etc/cron.d/a: echo one, two", "could be part of the command or another name"),
        ("guard_processes", "php{7,8}", "a pattern has no braces"),
        ("awake_hours", "Mon-Fry 08:00-18:00", '"Fry" is not a day of the week'),
        ("awake_hours", "Mon-Fri", "is not a range of hours"),
        ("update_window", "Sat 02:00-02:00", "ends when it starts"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(key, text, cause):
    with pytest.raises(Refused, match=cause):
        Config().for_vm("vm1", {key: text})


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("monday - FRIDAY 8:00 - 18:00", "Mon-Fri 08:00-18:00"),
        ("Mon..Wed, Fri 08:00-18:00, Sat Sun 10:00-12:00", "Mon-Wed,Fri 08:00-18:00, Sat-Sun 10:00-12:00"),
        ("Fri-Mon 00:00-24:00", "Mon,Fri-Sun 00:00-24:00"),
        ("Mon-Sun 22:00-06:00", "22:00-06:00"),
    ],
)
def test_weekdays(text, shown):
    settings = Config().for_vm("vm1", {"awake_hours": text})
    assert describe(settings)["awake_hours"] == shown
    assert Config().for_vm("vm1", describe(settings)) == settings


def test_a_file_of_the_first_release_with_such_a_list_opens_as_it_did_with_a_warning(tmp_path):
    config = loaded(tmp_path, '[defaults]\nprobe_replies = "80:200:ok, 22"\nwake_for = "/etc/cron.d/r: report,apt*"')
    assert config.defaults.probe_replies == (ProbeReply(80, 200, "ok"), ProbeReply(22))
    assert config.defaults.wake_for == ("/etc/cron.d/r: report", "apt*")
    assert ["could be part of" in each.detail for each in doubts(config, None)] == [True, True]


def test_observing_needs_no_idle_after():
    assert Config().for_vm("vm1", {"observe_only": "true"}).idle_after_seconds == 900


def test_a_pattern_without_a_vm_and_an_owner_who_does_not_exist_get_a_warning(tmp_path):
    config = loaded(
        tmp_path, '[[vm]]\nmatch = "web*, dbl"\nowners = ["root", "no-such-user", "@root", "@no-such-group"]'
    )
    assert [each.detail for each in doubts(config, ["web1", "db1"])] == [
        'match = "dbl" names no VM here',
        'the owner "no-such-user" is no user here',
        'the owner "@no-such-group" is no group here',
    ]
    assert len(doubts(config, None)) == 2
