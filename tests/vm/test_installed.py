"""SEaMLESS as users install it, outside the checkout. It brings up a lab of its own name."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from seamless.lab import layout
from seamless.linux.programs import run

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_release_brings_up_the_lab_and_parks(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT, timeout=300)
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{CHECKOUT}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, timeout=300)
    # The dependencies are borrowed. A folder that a .pth file names brings none of its own, so the checkout stays out.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "dependencies.pth").write_text(site.getsitepackages()[0])
    script = """
        trap 'seamless lab down' EXIT
        seamless lab up; eval "$(seamless lab env)"; seamless park vm1; virsh domstate vm1
        seamless lab client -- curl -sI vm1; cat /proc/$(cat /run/seamless-lab-$SEAMLESS_LAB/lab-daemon.pid)/cmdline
    """
    environment = {**os.environ, "PATH": f"{python.parent}:{os.environ['PATH']}", "SEAMLESS_LAB": f"{layout.SUFFIX}2"}
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(each in done.stdout for each in ("paused", "200 OK", str(python)))
    assert str(tmp_path) in run(python, "-c", "import seamless; print(seamless.__file__)", cwd=tmp_path)
