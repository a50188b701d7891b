import contextlib
import os
import socket

import pytest

from seamless.hypervisor.viewers import count_viewers


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_only_the_connections_that_the_server_has_accepted_count(tmp_path, family):
    with contextlib.ExitStack() as opened:
        server = opened.enter_context(socket.socket(family))
        server.bind(str(tmp_path / "vnc") if family == socket.AF_UNIX else ("127.0.0.1", 0))
        server.listen()
        place = server.getsockname()
        inside = f"><listen socket='{place}'/>" if family == socket.AF_UNIX else f" port='{place[1]}'>"
        xml = f"<domain><devices><graphics{inside}</graphics></devices></domain>"
        for count in range(3):
            assert count_viewers(xml, os.getpid()) == count
            opened.enter_context(socket.socket(family)).connect(place)
            opened.enter_context(server.accept()[0])
