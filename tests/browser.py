"""Chromium, with Cockpit's own web server and bridge to a real daemon.

The server asks for no password, so it and the browser run on the loopback of the lab's client namespace.
A folder that uses these fixtures gives them `api_socket`. Screenshots are left in pytest's `tmp_path`.
"""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from seamless.lab import network
from tests.driving import eventually, on_client

PACKAGES = {
    "chromium": "/usr/bin/chromium",
    "cockpit-bridge": "/usr/bin/cockpit-bridge",
    "cockpit-system": "/usr/share/cockpit/shell",
    "cockpit-ws": "/usr/lib/cockpit/cockpit-ws",
}
PAGE = "/cockpit/@localhost/seamless/index.html"
KEY_CODES = {"Backspace": 8, "Tab": 9, "Enter": 13, " ": 32, "ArrowUp": 38, "ArrowDown": 40}
_ports = itertools.count(9090)


@contextlib.contextmanager
def running(*command, env, **options):
    alone = ("env", "-i", *(f"{name}={value}" for name, value in env.items()))
    with subprocess.Popen([*network.on_client(), *alone, *command], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Browser:
    """One tab, driven with the DevTools protocol over a pair of pipes."""

    def __init__(self, process, pictures):
        self._process, self._pictures, self._unread, self._session = process, pictures, b"", {}
        self.errors = []
        tab = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **tab, flatten=True)
        self.send("Runtime.enable")
        self.send("Log.enable")
        self.resize(1280)

    def send(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (message := self._receive()):
            is_blocked = message["params"].get("entry", {}).get("source") == "security"
            if (is_blocked or message["method"] == "Runtime.exceptionThrown") and "/seamless/" in json.dumps(message):
                self.errors.append(message)
        assert "result" in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            self._unread += (part := self._process.stdout.read1())
            assert part, "the browser has ended"
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def evaluate(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression):
        """Its value for each visible `element` that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(each => each.checkVisibility()).map(element => {expression})")

    def texts(self, selector):
        return self.each(selector, "element.textContent")

    def shows(self, selector, expected):
        """`expected` is asked anew each time, since the daemon's figures move."""
        eventually(lambda: self.texts(selector) == expected(), 45, lambda: (self.texts(selector), expected()))

    def says(self, selector, words):
        eventually(lambda: words in " ".join(self.texts(selector)), 45, lambda: self.each("body", "element.innerText"))

    def click(self, selector):
        centre = "(box => [box.x + box.width / 2, box.y + box.height / 2])(element.getBoundingClientRect())"
        ((x, y),) = eventually(lambda: self.each(selector, f"(element.scrollIntoView(), {centre})"))
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, key):
        code, text = KEY_CODES[key], {"Enter": "\r", " ": " "}.get(key, "")
        self.send("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, text=text)
        self.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    def has_focus(self, selector):
        return self.evaluate(f"document.activeElement.matches({json.dumps(selector)})")

    def tab_to(self, selector):
        for _ in range(60):
            self.press("Tab")
            if self.has_focus(selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    def type(self, text):
        self.send("Input.insertText", text=text)

    def resize(self, width):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)

    def photograph(self, name):
        clip = {**self.send("Page.getLayoutMetrics")["cssContentSize"], "scale": 1}
        picture = self.send("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        (self._pictures / f"{name}.png").write_bytes(base64.b64decode(picture["data"]))


@pytest.fixture(scope="module")
def installed(api_socket):
    """A folder in which any user's bridge finds the page, set to the lab's socket."""
    if missing := [package for package, path in PACKAGES.items() if not Path(path).exists()]:
        subprocess.run(("scripts/setup", *missing), check=True)
    with tempfile.TemporaryDirectory() as name:
        page = shutil.copytree("cockpit", Path(name, "cockpit/seamless"))
        (page / "override.json").write_text(json.dumps({"config": {"socket": str(api_socket)}}))
        subprocess.run(("chmod", "-R", "a+rX", name), check=True)
        yield name


@pytest.fixture
def browser(installed, tmp_path):
    options = ("--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--disable-background-networking")
    chromium = (
        "chromium",
        *options,
        "--hide-scrollbars",
        "--remote-debugging-pipe",
        f"--user-data-dir={tmp_path}/profile",
    )
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": installed}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(
        "sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", *chromium, env=environment, **pipes
    ) as process:
        yield (browser := Browser(process, tmp_path))
        assert browser.errors == []


@pytest.fixture
def log_in(browser, installed):
    def log_in(uid, path=PAGE):
        port, home = next(_ports), tempfile.mkdtemp(dir=installed)
        os.chown(home, uid, uid)
        identity = ("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups")
        server = (PACKAGES["cockpit-ws"], "--no-tls", "--address=127.0.0.1", f"--port={port}")
        environment = {"PATH": "/usr/sbin:/usr/bin", "LANG": "C.UTF-8", "XDG_DATA_DIRS": f"{installed}:/usr/share"}
        environment |= {"HOME": home, "XDG_RUNTIME_DIR": home}
        servers.enter_context(running(*identity, *server, "--local-session=cockpit-bridge", env=environment))
        eventually(lambda: on_client("ss", "-Hltn", f"sport = :{port}"))
        browser.send("Page.navigate", url=f"http://127.0.0.1:{port}{path}")

    with contextlib.ExitStack() as servers:
        yield log_in


def row(vm, part):
    return f'.vm[data-name="{vm.name}"] {part}'


def messages(events):
    return [event.message for event in events][::-1][:10]
