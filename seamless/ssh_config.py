"""The user's SSH configuration for one host, as OpenSSH itself reads it."""

import getpass
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from seamless.linux.programs import ProgramFailed, run
from seamless.protocol.errors import Refused

_BRACKETED_IPV4 = re.compile(r"\[([\d.]+)\]")  # OpenSSH prints it so, and no URL has it so.


@dataclass(frozen=True)
class Options:
    hostname: str
    port: int
    user: str
    identity_files: tuple[str, ...]
    known_hosts: tuple[Path, ...]
    host_key_alias: str | None = None
    proxy_command: str | None = None
    proxy_jump: str | None = None
    revoked_host_keys: Path | None = None


def options_for(alias: str, user: str | None = None, port: int | None = None) -> Options:
    home, account_home = Path.home(), Path(f"~{getpass.getuser()}").expanduser()
    config = home / ".ssh/config"
    if not shutil.which("ssh") and not config.exists():
        keys = tuple(str(key) for key in sorted(home.glob(".ssh/id_*")) if not key.suffix and _is_usable(key))
        records = (home / ".ssh/known_hosts", Path("/etc/ssh/ssh_known_hosts"))
        return Options(alias, port or 22, user or getpass.getuser(), keys, records)
    given = [*(("-l", user) if user else ()), *(("-p", str(port)) if port else ())]
    if home != account_home and config.exists():  # OpenSSH goes by the account, and we by $HOME.
        given += ["-F", str(config)]
    try:
        lines = [line.partition(" ")[::2] for line in run("ssh", "-G", *given, "--", alias).splitlines()]
    except ProgramFailed as error:
        raise Refused(f"OpenSSH cannot read your SSH configuration: {error}") from None
    found = {key: value for key, value in lines if value != "none"}
    tokens = {"h": found["hostname"], "p": found["port"], "r": found["user"], "n": alias, "%": "%"}
    tokens |= {"d": str(home), "u": getpass.getuser(), "k": found.get("hostkeyalias", alias)}

    def expand(text: str) -> str:
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def path(text: str) -> Path:
        file = Path(expand(text)).expanduser()
        return home / file.relative_to(account_home) if file.is_relative_to(account_home / ".ssh") else file

    identities = (path(value) for key, value in lines if key == "identityfile")
    known_hosts = " ".join(found.get(key, "") for key in ("userknownhostsfile", "globalknownhostsfile"))
    return Options(
        *(found["hostname"], int(found["port"]), found["user"]),
        identity_files=tuple(str(file) for file in identities if _is_usable(file)),
        known_hosts=tuple(map(path, re.split(r" +(?=[/~])", known_hosts.strip()))),
        host_key_alias=found.get("hostkeyalias"),
        proxy_command=expand(found["proxycommand"]) if "proxycommand" in found else None,
        proxy_jump=_BRACKETED_IPV4.sub(r"\1", expand(found["proxyjump"])) if "proxyjump" in found else None,
        revoked_host_keys=path(found["revokedhostkeys"]) if "revokedhostkeys" in found else None,
    )


def _is_usable(identity: Path) -> bool:
    """paramiko cannot read these kinds, and its error would hide the real one. The agent can use a security key."""
    return identity.is_file() and not identity.name.endswith(("_sk", "id_dsa", "id_xmss"))
