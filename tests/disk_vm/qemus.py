"""A QEMU that a test can replace as a package manager does, and that no other lab uses."""

import re
import shutil
from pathlib import Path

from seamless.lab import layout
from tests.stock_host.image import host_image
from tests.vm.real_vm import virsh

OWN = Path("/usr/bin/qemu-system-x86_64")


class InstalledQemu:
    def __init__(self):
        self.path = layout.STATE / "usr/bin" / OWN.name
        if not self.path.parent.exists():
            self.path.parent.mkdir(parents=True)
            for name in ("lib", "share"):  # QEMU looks for its modules and firmware beside itself.
                (self.path.parents[1] / name).symlink_to(f"/usr/{name}")

    def _install(self, content):
        (draft := self.path.with_suffix(".new")).write_bytes(content)
        shutil.copymode(OWN, draft)
        draft.replace(self.path)

    def install_own(self):
        self._install(OWN.read_bytes())

    def install_script(self, text):
        self._install(f"#!/bin/sh\n{text}\n".encode())

    def install_debian_13s(self):
        root = host_image() / "root"
        libraries = root / "usr/lib/x86_64-linux-gnu"
        loader = f"{libraries}/ld-linux-x86-64.so.2 --library-path {libraries}"
        firmware = f"-L {root}/usr/share/qemu -L {root}/usr/share/seabios"
        own_modules = f"mount --bind {libraries}/qemu /usr/lib/x86_64-linux-gnu/qemu"  # It would abort on Debian 12's.
        start = f'{own_modules} && QEMU_MODULE_DIR={libraries}/qemu exec {loader} {root}{OWN} {firmware} "$@"'
        self.install_script(f"exec unshare --mount --propagation=slave sh -c '{start}' qemu \"$@\"")

    def define_for(self, vm):
        xml = re.sub("<emulator>.*</emulator>", f"<emulator>{self.path}</emulator>", virsh("dumpxml", "--inactive", vm))
        (file := layout.STATE / "definition.xml").write_text(xml)
        virsh("define", file)
