"""A file system of the test's own, on a loop device in a private mount namespace, is frozen and thawed."""

import os
import threading
import time

import pytest

from seamless.guest_agent import discovery, fs_freeze
from seamless.guest_agent.fs_freeze import frozen_filesystems
from seamless.linux import libc
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol.guest import Confirm, Discover
from tests.agent.guest import in_agent


@pytest.fixture
def with_own_filesystem(tmp_path, monkeypatch):
    folder, image = tmp_path / "a disk", tmp_path / "image"
    folder.mkdir()
    run("mkfs.ext4", "-q", image, "4M")
    every = fs_freeze._mount_points
    monkeypatch.setattr(fs_freeze, "_mount_points", lambda: [each for each in every() if str(folder) in each])

    def in_namespace(check):
        libc.unshare_mounts()
        run("mount", "-o", "loop", image, folder)
        assert os.path.ismount(folder)  # or fsfreeze would take the file system around it
        try:
            check(folder)
        finally:
            run("sh", "-c", 'fsfreeze --unfreeze "$0"; true', folder)

    return lambda check: in_agent(lambda: in_namespace(check))


def test_a_frozen_filesystem_inhibits_parking_until_it_is_thawed(with_own_filesystem, tell, monkeypatch):
    monkeypatch.setattr(discovery, "copy_obstacle", str)
    monkeypatch.setattr(discovery.socket_table, "outward_sockets", tuple)
    monkeypatch.setattr(discovery.socket_table, "holders", dict)

    def check(folder):
        before = os.stat(folder)
        assert not frozen_filesystems()
        run("fsfreeze", "--freeze", folder)
        frozen = f"the file system at {folder} is frozen"
        assert frozen in tell(Discover()).inhibitors
        assert frozen in tell(Confirm()).activity
        assert {frozen_filesystems() for _ in range(3)} == {(frozen,)}
        assert threading.active_count() == 2
        run("fsfreeze", "--unfreeze", folder)  # This fails if the agent has thawed it.
        assert wait_until(lambda: not frozen_filesystems(), 10)
        assert (os.stat(folder), os.listdir(folder)) == (before, ["lost+found"])

    assert not with_own_filesystem(check)


def test_a_slow_guest_is_not_taken_for_a_frozen_one(monkeypatch):
    monkeypatch.setattr(fs_freeze, "_PATIENCE_SECONDS", 0.6)
    monkeypatch.setattr(fs_freeze, "_mount_points", lambda: time.sleep(1.5) or [])
    assert frozen_filesystems() == ()


def test_a_kernel_that_hides_what_a_thread_waits_for_only_delays_the_answer(with_own_filesystem, monkeypatch):
    monkeypatch.setattr(fs_freeze, "_WAITING_FOR_THAW", "something else")
    monkeypatch.setattr(fs_freeze, "_PATIENCE_SECONDS", 0.3)

    def check(folder):
        run("fsfreeze", "--freeze", folder)
        assert frozen_filesystems() == (f"the file system at {folder} is frozen or does not respond",)

    assert not with_own_filesystem(check)
