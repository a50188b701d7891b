"""The root file system of the namespace that stands in for a VM."""

import shutil
from pathlib import Path

from seamless.lab import images
from seamless.linux.programs import run
from seamless.sink.image import bootstrap

PACKAGES = (
    *("python3", "iproute2", "procps", "nftables", "openssl", "tmux", "openssh-server", "nginx"),
    *("dropbear-bin", "vsftpd", "lighttpd", "php-cgi", "apache2", "libapache2-mod-php", "tomcat10"),
    *("redis-server", "dnsmasq-base", "python3-websockets", "libc6-i386"),
    *("nodejs", "golang-go", "default-jdk-headless"),
)
COMPILED = [Path(__file__).with_name("gateways") / name for name in ("Ticker.java", "ticker.go")]


def stand_in_root():
    def build(folder):
        bootstrap(root := folder / "root", PACKAGES)
        for source in COMPILED:
            shutil.copy(source, root / "tmp")
        script = (
            "mount -t proc proc /proc; cd /tmp; javac -d /usr/local/lib Ticker.java; "
            "CGO_ENABLED=0 GOCACHE=/tmp/cache go build -o /usr/local/bin/ticker ticker.go; rm -r /tmp/*"
        )
        run("unshare", "--mount", "chroot", root, "sh", "-ec", script, timeout=600)

    recipe = (PACKAGES, [source.read_text() for source in COMPILED])
    return images.cached("stand-in", recipe, build, print, "Building the stand-in guest") / "root"
