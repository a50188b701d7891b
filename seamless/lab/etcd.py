"""A throw-away etcd of one member, which demands TLS and a client certificate."""

import ipaddress
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from seamless.config.settings import FleetSettings
from seamless.linux.programs import run
from seamless.linux.waiting import wait_until
from seamless.protocol.errors import SeamlessError

_START_SECONDS = 60
_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-days", "365")


def free_loopback_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Etcd:
    """`listen` is "ADDRESS:PORT". `prefix` is put before the command, to enter a namespace; it must end in an exec.

    The data and certificates in `folder` outlast a stop, so that it can start again.
    """

    def __init__(self, folder: Path, listen: str, prefix: Sequence[str] = ()) -> None:
        self.folder = folder
        self.url = f"https://{listen}"
        self.ca, self.certificate, self.key = folder / "ca.pem", folder / "client.pem", folder / "client.key"
        self.process: subprocess.Popen[bytes] | None = None
        self._prefix = prefix
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not self.certificate.exists():
            self._make_certificates(ipaddress.ip_address(listen.rpartition(":")[0].strip("[]")).compressed)

    def command(self) -> list[str]:
        """It runs in `folder`, because etcd takes only a relative path for the unused socket of other members."""
        members = "unix://members:0"
        return [
            *self._prefix,
            *("env", f"--chdir={self.folder}", "etcd", "--name=lab", "--data-dir=data", "--logger=zap"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={members}", f"--initial-advertise-peer-urls={members}"),
            *(f"--initial-cluster=lab={members}", "--heartbeat-interval=20", "--election-timeout=200"),
            *("--cert-file=server.pem", "--key-file=server.key", "--trusted-ca-file=ca.pem", "--client-cert-auth"),
            "--auto-compaction-retention=1h",
        ]

    def start(self) -> None:
        """Returns when it serves."""
        log = self.folder / "etcd.log"
        with log.open("wb") as output:
            process = self.process = subprocess.Popen(
                self.command(), stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

        def serves() -> bool:
            return b"serving client traffic" in log.read_bytes()

        wait_until(lambda: serves() or process.poll() is not None, _START_SECONDS)
        if not serves():
            self.stop()
            raise SeamlessError(f"etcd did not start; is etcd-server installed?\n{log.read_text()[-1000:]}")

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def settings(self, host: str, prefix: str = "/seamless") -> FleetSettings:
        return FleetSettings((self.url,), host, host, self.ca, self.certificate, self.key, prefix)

    def toml(self) -> str:
        """The lines of a [fleet] table that lead to it."""
        return f'etcd = ["{self.url}"]\nca = "{self.ca}"\ncertificate = "{self.certificate}"\nkey = "{self.key}"\n'

    def _make_certificates(self, address: str) -> None:
        def make(name: str, *extensions: str) -> None:
            signer = () if name == "ca" else ("-CA", "ca.pem", "-CAkey", "ca.key")
            run(
                *("openssl", "req", "-x509", "-config", "/dev/null", *_NEW_KEY, *signer, "-subj", f"/CN=lab {name}"),
                *("-keyout", f"{name}.key", "-out", f"{name}.pem", *(f"-addext={each}" for each in extensions)),
                cwd=self.folder,
            )

        make("ca", "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
        # etcd's JSON gateway is a client of etcd itself, with the server's certificate.
        make("server", f"subjectAltName=IP:{address}", "extendedKeyUsage=serverAuth,clientAuth")
        make("client", "extendedKeyUsage=clientAuth")
