"""The page for Cockpit, in Chromium, against the real daemon."""

import re

import pytest

from seamless.cli.wording import size
from tests.browser import messages, row
from tests.driving import eventually
from tests.users import OWNER, STRANGER

pytestmark = pytest.mark.long

MARKUP = "<img src=x>"


def test_it_agrees_with_the_api_about_three_vms_and_fits_a_phone(host, make_vm, browser, log_in):
    parked, held, observed = vms = sorted((make_vm() for _ in range(3)), key=lambda vm: vm.name)
    parked.run(f"cp /usr/bin/python3 '/tmp/{MARKUP}'")
    parked.start(f"'/tmp/{MARKUP}' /gateways/store.py epoll", 7000)
    for vm in (parked, observed):
        vm.run("setsid python3 -c 'import signal; ballast = b\"x\" * (200 << 20); signal.pause()' >/dev/null 2>&1 &")
    observed.policy(observe_only="true", idle_after="2s", strategy="swap")
    held.policy(idle_after="1h")
    held.opened.enter_context(host.api.keep_awake(held.name, f"the backup {MARKUP}"))
    link = parked.connect(7000)
    parked.park()
    log_in(0)
    browser.shows(".badge", lambda: ["parked", "running", "running", "observed"])

    link.sendall(b"open\n")
    assert MARKUP in parked.woke()
    browser.shows(row(parked, ".badge"), lambda: ["running"])
    link.close()
    eventually(lambda: observed.events("would_park"), 90, lambda: host.api.why(observed.name))
    assert parked.park(strategy="swap").freed_bytes > 100 << 20
    browser.shows(".freed", lambda: [f"{size(parked.status().freed_bytes)} given back", "", ""])
    browser.shows("#figures p:nth-child(1) b", lambda: [size(sum(each.freed_bytes for each in host.api.statuses()))])
    browser.says("#figures", "1 of 3 parked")
    browser.shows("#events span", lambda: messages(host.api.events()))
    browser.says("#events", f"{observed.name} would park:")
    for vm in vms:
        browser.click(row(vm, ".name"))
        browser.shows(row(vm, ".events span"), lambda vm=vm: messages(host.api.events(vm.name)))
    browser.shows(row(held, ".why"), lambda: [host.api.why(held.name).reason])
    browser.says(row(held, ".why"), MARKUP)
    browser.says(row(parked, ".facts"), parked.status().last_wake.cause)
    gateway = parked.gateway(MARKUP)
    browser.says(row(parked, ".gateways"), f"{MARKUP} tcp/7000 {gateway.mode}: {gateway.reason}")
    assert browser.evaluate("document.images.length") == 0

    assert_it_shows_the_report(host, browser, parked, held, observed)
    browser.photograph("desktop")
    browser.resize(360)
    browser.photograph("phone")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert max(browser.each("button, input, select, svg", "element.getBoundingClientRect().right")) <= 360
    browser.click("#filter")
    browser.type("observed")
    browser.shows(".name", lambda: [observed.name])


def assert_it_shows_the_report(host, browser, parked, held, observed):
    """The history grows meanwhile, so the page's figures must lie between those of two reports."""

    def figures():
        report = host.api.report(seconds=3600)
        (history,) = (each for each in report.vms if each.name == parked.name)
        return history.parked_seconds, report.saved_bytes / (1 << 20), report.would_save_bytes / (1 << 20)

    def shown():
        (spent,), tiles = browser.texts(row(parked, ".timeline")), " ".join(browser.texts("#figures p"))
        time = re.match(r"parked (?:(\d+) min)? ?(?:([\d.]+) s)?", spent)
        amounts = [re.search(rf"(\d+) MiB {label}", tiles) for label in ("given back on average", "more if")]
        if not (time and all(amounts)):
            return 0, 0, 0
        return int(time[1] or 0) * 60 + float(time[2] or 0), *(int(amount[1]) for amount in amounts)

    earlier = shown()[0]
    eventually(lambda: figures()[0] > earlier + 5, 90)
    before = figures()
    browser.tab_to("#span")
    browser.press("ArrowUp")
    eventually(lambda: shown()[0] >= before[0] - 1, 10, lambda: (shown(), before))
    for value, *bounds in zip(shown(), before, figures(), strict=True):
        assert value > 0 and min(bounds) - 2 <= value <= max(bounds) + 2
    drawn = [set(browser.each(row(vm, "path"), "element.classList[0]")) for vm in (parked, held, observed)]
    assert ("parked" in drawn[0], "awake" in drawn[1], "would" in drawn[2]) == (True, True, True)
    assert browser.each("#memory path:not(.grid)", "element.getBBox().height > 0") == [True, True]


def test_every_action_works_by_keyboard(host, vm, browser, log_in):
    vm.opened.callback(host.api.policy, vm.name, {"idle_after": None, "strategy": None})
    log_in(0)
    browser.says(".name", vm.name)
    browser.tab_to(".park")
    browser.press("Enter")
    browser.shows(".badge", lambda: ["parked"])
    assert vm.is_paused() and browser.has_focus(".park")
    browser.tab_to(".wake")
    browser.press(" ")
    browser.shows(".badge", lambda: ["running"])
    assert not vm.is_paused()

    browser.tab_to(".name")
    browser.press("Enter")
    browser.tab_to("[name=idle_after]")
    browser.type("soon")
    browser.press("Enter")
    browser.says(".outcome.failure", "soon")
    vm.park()
    browser.shows(".why", lambda: [host.api.why(vm.name).reason])
    assert browser.each(":focus", "element.value") == ["soon"]
    for _ in "soon":
        browser.press("Backspace")
    browser.type("2h")
    browser.tab_to("[name=strategy]")
    browser.press("ArrowDown")
    browser.tab_to(".policy button")
    browser.press("Enter")
    browser.says(".outcome", "Saved: idle_after is 2h, strategy is swap.")
    assert host.api.policy(vm.name).overrides == {"idle_after": "2h", "strategy": "swap"}

    browser.tab_to(".keep")
    browser.press("Enter")
    browser.says(".outcome", "kept awake for 1 h")
    browser.says(".why", "a request in Cockpit")
    assert not vm.is_paused()
    browser.tab_to(".park")
    browser.press("Enter")
    browser.says(".outcome.failure", "a request in Cockpit")
    browser.tab_to(".release")
    browser.press("Enter")
    browser.says(".outcome", "may be parked again")
    browser.tab_to("[name=idle_after]")
    browser.press("Backspace")
    browser.press("Enter")
    browser.says(".outcome", "Saved: idle_after is off.")
    assert host.api.policy(vm.name).overrides == {"strategy": "swap"}
    vm.park()


def test_a_tenant_sees_and_controls_only_their_own_vm(make_vm, browser, log_in):
    own, other = make_vm(), make_vm()
    own.policy(owners="nobody")
    other.park()
    log_in(OWNER)
    browser.shows(".name", lambda: [own.name])
    eventually(lambda: "on average" in "".join(browser.texts(".card")))  # The report's chart moves the button.
    browser.click(".park")
    browser.shows(".badge", lambda: ["parked"])
    assert own.is_paused()
    browser.says("#events", own.events("parked")[0])
    browser.says(".timeline", "awake")
    browser.click(".wake")
    browser.shows(".badge", lambda: ["running"])
    (everything,) = browser.texts("body")
    assert (other.name in everything, "would fit" in everything) == (False, False)

    log_in(STRANGER)
    browser.says("#empty", "No VMs to show")
    assert own.name not in browser.texts("body")[0]


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_it_says_what_to_do_while_the_daemon_is_down_and_then_recovers(host, vm, browser, log_in, end):
    log_in(0)
    browser.shows(".name", lambda: [vm.name])
    getattr(host, end)()
    browser.says("#down", "sudo systemctl start seamless")
    browser.says("#down", f"Nothing listens on {host.socket}")
    assert browser.texts("button") == []
    browser.photograph("down")
    host.start()
    vm.park()
    browser.shows(".badge", lambda: ["parked"])
    browser.shows("#events span", lambda: messages(host.api.events()))
    assert browser.texts("#down") == []


def test_cockpits_menu_leads_to_it(vm, browser, log_in):
    browser.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])
    log_in(0, "/")
    browser.click('nav a[href$="/seamless"]')
    frame = ('iframe[src*="/seamless/"]', "element.contentDocument.querySelector('.name')?.textContent")
    eventually(lambda: browser.each(*frame) == [vm.name], 45)
    browser.photograph("shell")
