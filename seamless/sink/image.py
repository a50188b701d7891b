"""The sink's image, which is made of Debian's packages and needs no container registry."""

import functools
import shutil
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import docker

from seamless.linux.programs import run
from seamless.protocol.errors import Refused, SeamlessError

# Debian 12's CRIU cannot restore on recent kernels.
SUITE = "trixie"
_PACKAGED = Path(sys.prefix, "sink.tar.gz")


@functools.cache
def debian_mirror() -> str:
    """The archive that this machine's APT takes Debian's packages from."""
    listing = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian")
    if not listing.split():
        raise Refused("APT knows no Debian mirror; add one to its sources and run `apt-get update`")
    return listing.split()[0]


def bootstrap(target: Path, packages: Iterable[str], variant: str = "apt", suite: str = SUITE) -> None:
    """Make a Debian root file system: a tar file if `target` ends in .tar, else a directory."""
    if not shutil.which("mmdebstrap"):
        raise Refused("building the image needs mmdebstrap; run `apt-get install mmdebstrap`")
    skipped = [f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")]
    skipped.append("--dpkgopt=path-include=/usr/share/man/man[1-9]")  # Java's packages need the folders.
    skipped.append("--dpkgopt=path-include=/usr/share/doc/*/copyright")  # The sink's image is passed on.
    options = [f"--variant={variant}", f"--include={','.join(packages)}", *skipped]
    # A mount namespace keeps mmdebstrap's /dev and /proc mounts from outliving a build that is killed.
    run("unshare", "--mount", "mmdebstrap", *options, suite, target, debian_mirror(), timeout=1800)


def build_sink_archive(target: Path) -> None:
    bootstrap(target, ["criu"], variant="essential")


def provide_sink_image(docker_host: str, image: str, archive: Path | None, say: Callable[[str], None]) -> None:
    """From the archive, or else the package's, or else one that is built now."""
    with tempfile.TemporaryDirectory() as folder:
        if not (archive := archive or (_PACKAGED if _PACKAGED.exists() else None)):
            say("Building the Docker image for stand-in copies, which takes about a minute")
            try:
                build_sink_archive(archive := Path(folder, "sink.tar"))
            except SeamlessError as error:
                raise Refused(
                    f"{error}; or run `seamless sink-image FILE` with the seamless-sink_*.tar.gz of `scripts/package`"
                ) from None
        say("Loading the image into Docker")
        import_sink_image(docker_host, archive, image)


def import_sink_image(docker_host: str, archive: Path, image: str) -> None:
    repository, _, tag = image.rpartition(":") if ":" in image else (image, "", "latest")
    try:
        with tarfile.open(archive) as members:
            has_criu = any(each.name.endswith("bin/criu") for each in members)
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise Refused(f"cannot read {archive} as a tar file: {str(error).splitlines()[0]}") from None
    if not has_criu:
        raise Refused(f"{archive} is not the image for stand-in copies: it has no CRIU")
    try:
        with docker.APIClient(docker_host, version="auto", timeout=1800) as api:
            api.import_image_from_file(str(archive), repository, tag)
            api.inspect_image(image)
    except (docker.errors.DockerException, OSError) as error:
        raise Refused(f"Docker at {docker_host} did not load the image for stand-in copies: {error}") from error
