"""The agent's change of clock for a park, against a folder that stands for the guest."""

import pytest

from seamless.guest_agent import clocksource


@pytest.mark.parametrize(
    ("before", "offered", "parked"),
    [
        ("tsc", "tsc kvm-clock hpet acpi_pm", "kvm-clock"),
        ("tsc", "tsc acpi_pm", "acpi_pm"),
        ("tsc", "tsc", "tsc"),
        ("kvm-clock", "kvm-clock tsc", "kvm-clock"),
    ],
)
def test_a_guest_leaves_the_tsc_for_a_park_and_returns_to_what_it_had(tmp_path, before, offered, parked):
    (folder := tmp_path / "sys/devices/system/clocksource/clocksource0").mkdir(parents=True)
    (folder / "available_clocksource").write_text(f"{offered} \n")
    (current := folder / "current_clocksource").write_text(f"{before}\n")
    for change, expected in ((clocksource.leave_tsc, parked), (clocksource.return_to_tsc, before)):
        for _ in range(2):
            change(tmp_path)
            assert current.read_text().strip() == expected
