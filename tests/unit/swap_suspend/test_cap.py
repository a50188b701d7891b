"""The cap, on directories that behave like cgroups."""

import errno
import os
from pathlib import Path

import pytest

from seamless.linux import cgroups
from seamless.protocol.errors import Refused
from seamless.swap_suspend import cap
from seamless.swap_suspend.cap import Cap

MIB = 1 << 20
LIMIT, OOM = "memory.limit_in_bytes", "memory.oom_control"
KERNELS = {
    "v1": {"memory.usage_in_bytes": "", LIMIT: str(900 * MIB), OOM: "oom_kill_disable 0\nunder_oom 0"},
    "v2": {"memory.current": "", "memory.high": "max", "memory.max": "max", "memory.reclaim": ""},
    "v2 without reclaim": {"memory.current": "", "memory.high": str(900 * MIB), "memory.max": "max"},
}


class Cgroup:
    def __init__(self, folder, files):
        self.folder, self.files, self.writes, self.floor_bytes, self.error = folder, files, [], 0, errno.EBUSY
        for name, text in {**files, "cgroup.procs": "1234"}.items():
            (folder / name).write_bytes(text.encode())
        self.charge(300 * MIB)

    def charge(self, size_bytes):
        self.charged = size_bytes
        (self.folder / next(iter(self.files))).write_bytes(b"%d" % size_bytes)

    def write(self, path, text):
        self.writes.append((path.name, text))
        path.write_bytes(text.encode())
        if path.name != OOM and text != "max":
            wanted = self.charged - int(text) if path.name == "memory.reclaim" else int(text)
            self.charge(min(self.charged, max(wanted, self.floor_bytes)))
            if wanted < self.floor_bytes:
                raise OSError(self.error, os.strerror(self.error))

    def is_lifted(self):
        before = {**self.files, OOM: "0"}
        return all(text == before[name] for name, text in dict(self.writes).items() if name != "memory.reclaim")


@pytest.fixture(params=KERNELS)
def cgroup(request, tmp_path, monkeypatch):
    fake = Cgroup(tmp_path, KERNELS[request.param])
    monkeypatch.setattr(cgroups, "memory_cgroup", lambda _: tmp_path)
    monkeypatch.setattr(cap, "_WRITEBACK_SECONDS", 0)
    monkeypatch.setattr(Path, "write_text", lambda path, text: fake.write(path, text))
    return fake


@pytest.mark.parametrize("floor_mib", [0, 200])
def test_a_squeeze_goes_as_far_as_it_can_and_cannot_kill(cgroup, floor_mib):
    cgroup.floor_bytes, lifted = floor_mib * MIB, []
    Cap.of(1234).squeeze(50 * MIB, lambda: lifted.append(cgroup.is_lifted()))
    assert cgroup.charged == max(50, floor_mib) * MIB
    assert len(lifted) > 1
    assert all([*lifted, cgroup.is_lifted()])
    assert "memory.max" not in dict(cgroup.writes)
    for index, (name, text) in enumerate(cgroup.writes):
        if name == LIMIT and text != cgroup.files[LIMIT]:
            assert dict(cgroup.writes[:index])[OOM] == "1"


@pytest.mark.parametrize(("stall_mib", "left_mib"), [(150, 4), (20, 20)])
def test_a_squeeze_waits_out_a_stall_only_far_from_its_target(cgroup, stall_mib, left_mib):
    stalled = []

    def proceed():
        stalled.append(cgroup.charged == stall_mib * MIB)
        cgroup.floor_bytes = stall_mib * MIB if sum(stalled) < 7 else 0

    Cap.of(1234).squeeze(4 * MIB, proceed)
    assert cgroup.charged == left_mib * MIB


def test_a_squeeze_that_fails_lifts_the_cap(cgroup):
    cgroup.floor_bytes, cgroup.error = 200 * MIB, errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        Cap.of(1234).squeeze(0, lambda: None)
    assert cgroup.is_lifted()


def test_the_root_cgroup_is_not_ours_to_squeeze(cgroup, monkeypatch):
    monkeypatch.setattr(cgroups, "hierarchies", lambda: {"memory": cgroup.folder})
    with pytest.raises(Refused, match="no memory cgroup"):
        Cap.of(1234)


@pytest.mark.parametrize(
    ("name", "value", "is_obstacle"),
    [
        ("vm/memory.swap.max", 0, True),
        ("vm/memory.swap.max", 100 * MIB, False),
        ("vm/memory.swappiness", 0, True),
        ("memory.swap.max", 299 * MIB, True),
        ("memory.swap.max", 300 * MIB, False),
        ("memory.swap.max", "max", False),
        ("memory.zswap.writeback", 0, True),
    ],
)
def test_a_cgroup_or_an_ancestor_that_forbids_swapping_is_named(tmp_path, name, value, is_obstacle):
    (tmp_path / "vm").mkdir()
    for file, text in {"memory.swap.current": 230 * MIB, "vm/memory.swap.current": 30 * MIB, name: value}.items():
        (tmp_path / file).write_text(f"{text}\n")
    obstacle = Cap(str(tmp_path / "vm"), {}).swap_obstacle(100 * MIB)
    assert str(tmp_path / name) in obstacle if is_obstacle else not obstacle


def test_without_swappiness_an_older_kernel_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cap, "_SWAPPINESS", tmp_path / "swappiness")
    (tmp_path / "swappiness").write_text("0\n")
    assert Cap(str(tmp_path), {}).swap_obstacle(0) == ""
    assert "vm.swappiness" in Cap(str(tmp_path / "refuses writes"), {}).swap_obstacle(0)


@pytest.mark.parametrize(
    ("charge", "counts"),
    [
        ("memory.current", "file {}\nfile_mapped {}\n"),
        ("memory.usage_in_bytes", "total_cache {}\ntotal_mapped_file {}\n"),
    ],
)
def test_the_disk_images_cache_is_not_the_vms_own(tmp_path, charge, counts):
    (tmp_path / charge).write_text(str(900 * MIB))
    (tmp_path / "memory.stat").write_text(counts.format(300 * MIB, 20 * MIB))
    assert Cap(str(tmp_path), {}).own_bytes() == 620 * MIB
