"""Debian 13 with KVM, cgroup v2, systemd and AppArmor, itself in a VM. `scripts/test-host` runs these."""

import tempfile
import time
from pathlib import Path

import pytest

from tests.stock_host.image import host_image
from tests.stock_host.machine import StockHost
from tests.stock_host.operating import Operator


@pytest.fixture(scope="module")
def stock():
    built = host_image()
    with tempfile.TemporaryDirectory(prefix="stock-", dir="/var/tmp") as folder:
        host = StockHost(Path(folder), built)
        try:
            host.resume()
            host.run(f"date -s @{time.time():.0f}")
            yield host
        finally:
            host.stop()


@pytest.fixture
def operator(stock):
    operator = Operator(stock)
    with operator.opened:
        yield operator
        print(stock.run(f"journalctl -u seamless --since @{operator.began:.0f} --no-pager"))
