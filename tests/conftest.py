import pytest

pytest.register_assert_rewrite(
    "tests.browser", "tests.driving", "tests.leaks", "tests.servers", "tests.soak", "tests.unit.world"
)


def pytest_addoption(parser):
    parser.addoption("--network", choices=("ovs", "bridge"), default="ovs", help="the lab's kind of bridge")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--network") != "ovs":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("open_vswitch")])
        items[:] = [item for item in items if not item.get_closest_marker("open_vswitch")]


@pytest.fixture(scope="session")
def bridge_kind(request):
    return request.config.getoption("--network")
