"""Only the container's own cgroups are ever taken for sinks."""

import pytest

from seamless.linux import cgroups
from seamless.sink.limits import SinkCgroups


@pytest.mark.parametrize("controller", ["memory", cgroups.UNIFIED])
def test_the_children_of_another_cgroup_are_not_sinks(tmp_path, monkeypatch, controller):
    (own := tmp_path / "docker-abc123.scope/seamless-1").mkdir(parents=True)
    homes = {1: own.parent, 2: tmp_path}
    monkeypatch.setattr(cgroups, "cgroups_of", lambda pid: {controller: homes[pid]})
    assert SinkCgroups(1, "abc123").names() == ["seamless-1"]
    with pytest.raises(ProcessLookupError):
        SinkCgroups(2, "abc123")


def test_a_member_that_has_just_been_reaped_is_left_out(tmp_path):
    (tmp_path / "cgroup.procs").write_text("17\n0\n40\n")
    assert cgroups.members(tmp_path) == [17, 40]
