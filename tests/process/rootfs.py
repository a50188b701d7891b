"""The root file system of the namespace that stands in for a VM."""

from seamless.lab import images
from seamless.sink.image import bootstrap

PACKAGES = (
    *("criu", "python3", "iproute2", "procps", "nftables", "openssl", "tmux", "openssh-server", "nginx"),
    *("dropbear-bin", "vsftpd", "lighttpd", "php-cgi", "apache2", "libapache2-mod-php", "tomcat10"),
    *("redis-server", "dnsmasq-base", "python3-websockets", "libc6-i386"),
)


def stand_in_root():
    def build(folder):
        bootstrap(folder / "root", PACKAGES)

    return images.cached("stand-in", PACKAGES, build, print, "Building the stand-in guest") / "root"
