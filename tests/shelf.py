"""For the machines that only pretend to save a VM."""


class PlainShelf:
    def __init__(self, machine):
        self._machine = machine

    def save(self, _needed_bytes, _proceed):
        self._machine.save()

    def restore_paused(self):
        if self._machine.state() == "saved":
            self._machine.restore_paused()

    def lay_out(self, _is_wanted):
        return False

    def _do_nothing(self, *_):
        pass

    fetch = note_pages = clear = _do_nothing


class Shelved:
    _autostarts = False

    def shelf(self, _folder):
        return PlainShelf(self)

    def qemu_swap(self, _folder):
        return None

    def autostarts(self):
        return self._autostarts

    def set_autostart(self, wanted):
        self._autostarts = wanted
