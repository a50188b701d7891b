import pytest

pytest.register_assert_rewrite("tests.driving", "tests.leaks")


def pytest_addoption(parser):
    parser.addoption("--network", choices=("ovs", "bridge"), default="ovs", help="the lab's kind of bridge")


@pytest.fixture(scope="session")
def bridge_kind(request):
    return request.config.getoption("--network")
