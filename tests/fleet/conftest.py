"""A real etcd with TLS, on loopback."""

import pytest

from seamless.lab.etcd import Etcd, free_loopback_address


@pytest.fixture(scope="package")
def _etcd(tmp_path_factory):
    etcd = Etcd(tmp_path_factory.mktemp("etcd"), free_loopback_address())
    yield etcd
    etcd.stop()


@pytest.fixture
def etcd(_etcd):
    if not _etcd.process:
        _etcd.start()
    return _etcd


@pytest.fixture
def prefix(request):
    return f"/{request.node.originalname}"
