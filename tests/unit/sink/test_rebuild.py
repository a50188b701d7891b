"""What of a guest's CRIU images and files reaches the sink."""

import mmap

import pytest

from seamless.protocol import criu_schemas as schemas
from seamless.protocol import criu_wire as wire
from seamless.protocol.criu_wire import Magic
from seamless.protocol.errors import BadMessage
from seamless.protocol.state import Identity, MappedFile, Rseq, Span
from seamless.sink import file_cache
from seamless.sink.file_cache import FileCache
from seamless.sink.rebuild import MOST_DESCRIPTORS, NOBODY, rebuild
from tests.unit.samples import FILE_STATUS, HEAP, PAGE, PROGRAM, SHARED, core, field, mm, pagemap, process_image, vma

FREE = 0x700000


def rebuilt(**changes):
    return rebuild(process_image(**changes), 300, {PROGRAM: 7}, {0: 8}).images


def core_of(images, tid=300):
    schema = schemas.CORE if tid == 300 else {"thread_core": schemas.CORE["thread_core"]}
    return wire.first_entry(Magic.CORE, schema, images[f"core-{tid}.img"])


def test_unknown_fields_leave_no_trace():
    extra = field(99, b"smuggled") + field(98, 1)
    doctored = rebuilt(cores=(core(extra=extra),), mm=mm(extra=extra), pagemap=pagemap((HEAP, 2), extra=extra))
    assert doctored == rebuilt()


def test_every_thread_is_nobody_without_capabilities():
    images = rebuilt(tids=(10, 11), identity=Identity((10, 11), 1, 0, 0, 0, 0), cores=(core(), core(leader=False)))
    for tid in (300, 301):
        credentials = core_of(images, tid)["thread_core"]["creds"]
        assert {value for name, value in credentials.items() if name.endswith("id")} == {NOBODY}
        assert [value for name, value in credentials.items() if name.startswith("cap_")] == [[0, 0]] * 4
        assert credentials["no_new_privs"] == 1


def test_mappings_become_private_and_shared_ones_inaccessible():
    images = rebuilt(mm=mm(vma(FREE, FREE + PAGE, flags=mmap.MAP_SHARED | 0x2000)))
    lenient = {"vmas": wire.Field(14, schemas.GUEST_MM["vmas"].kind, most=9)}
    areas = {area["start"]: area for area in wire.first_entry(Magic.MM, lenient, images["mm-300.img"])["vmas"]}
    assert list(areas) == [PROGRAM, HEAP, FREE, SHARED.start]
    assert (areas[FREE]["flags"], areas[FREE]["shmid"]) == (mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0)
    assert areas[SHARED.start]["prot"] == 0
    files = (wire.decode(schemas.FILE, entry) for entry in wire.entries(Magic.FILES, images["files.img"]))
    names = {each["id"]: each["reg"]["name"] for each in files}
    assert names[areas[PROGRAM]["shmid"]] == b"/inherited/7"
    assert set(names.values()) == {b"/", b"/inherited/7", b"/inherited/8"}


def test_restartable_sequences_are_left_for_after_the_confinement():
    result = rebuild(process_image(cores=(core(rseq=(HEAP, 32, 7)),)), 300, {PROGRAM: 7}, {0: 8})
    assert (result.images, result.rseqs) == (rebuilt(), (Rseq(HEAP, 32, 7),))


def test_an_interrupted_call_is_rewound():
    registers = core_of(rebuilt(cores=(core(ax=2**64 - 516, orig_ax=7),)))["thread_info"]["gpregs"]
    assert (registers["ax"], registers["ip"]) == (7, 0x400100)


def test_a_run_of_pages_may_span_adjacent_mappings():
    images = rebuilt(mm=mm(vma(HEAP + 4 * PAGE, HEAP + 5 * PAGE)), pagemap=pagemap((HEAP + 3 * PAGE, 2)))
    _, run = wire.entries(Magic.PAGEMAP, images["pagemap-300.img"])
    assert wire.decode(schemas.PAGEMAP_ENTRY, run) == {"vaddr": HEAP + 3 * PAGE, "nr_pages": 2, "flags": 4}


DOCTORED = {
    "overlapping mappings": ({"mm": mm(vma(HEAP + PAGE, HEAP + 9 * PAGE))}, "overlap"),
    "shared over private": ({"shared": (Span(HEAP, HEAP + PAGE),)}, "overlap"),
    "backward mapping": ({"mm": mm(vma(FREE + PAGE, FREE))}, "overlap"),
    "empty mapping": ({"mm": mm(vma(FREE, FREE))}, "overlap"),
    "unaligned mapping": ({"mm": mm(vma(FREE, FREE + 1))}, "overlap"),
    "kernel space": ({"mm": mm(vma(1 << 47, (1 << 47) + PAGE))}, "outside user space"),
    "file that was not sent": ({"mm": mm(vma(FREE, FREE + PAGE, FILE_STATUS))}, "cannot be copied"),
    "pages past a mapping": ({"pagemap": pagemap((HEAP + 3 * PAGE, 2))}, "outside its mappings"),
    "pages before any mapping": ({"pagemap": pagemap((0, 2))}, "outside its mappings"),
    "a page twice": ({"pagemap": pagemap((HEAP, 1), (HEAP, 1))}, "outside its mappings"),
    "unaligned pages": ({"pagemap": pagemap((HEAP + 1, 2))}, "outside its mappings"),
    "wrong total": ({"pages_bytes": PAGE}, "does not match"),
    "32-bit": ({"cores": (core(cs=0x23),)}, "64-bit"),
    "no leader": ({"cores": (core(leader=False),)}, "described wrongly"),
    "no threads": ({"cores": ()}, "described wrongly"),
    "another image": ({"mm": core()}, "not one of CRIU's"),
    "cut short": ({"mm": mm()[:-1]}, "cut short"),
}


@pytest.mark.parametrize("case", DOCTORED)
def test_a_doctored_image_is_refused(case):
    changes, complaint = DOCTORED[case]
    with pytest.raises(BadMessage, match=complaint):
        rebuilt(**changes)


@pytest.mark.parametrize("number", [-1, MOST_DESCRIPTORS])
def test_a_descriptor_out_of_range_is_refused(number):
    with pytest.raises(BadMessage, match="descriptor"):
        rebuild(process_image(), 300, {PROGRAM: 7}, {number: 8})


def obtain(cache, vm, content, key="libc", size_bytes=None):
    file = MappedFile(key, len(content) if size_bytes is None else size_bytes, "source", ())
    return cache.obtain(vm, file, lambda _, offset, length: content[offset : offset + length])


def test_a_vm_can_neither_read_nor_poison_anothers_file(tmp_path):
    cache = FileCache(tmp_path)
    secret = obtain(cache, "vm-a", b"secret")
    for key in ("libc", secret.name, f"../vm-a/{secret.name}", next((tmp_path / "by-hash").iterdir()).name):
        assert obtain(cache, "vm-b", b"poison", key).read_bytes() == b"poison"
    assert obtain(cache, "vm-a", b"not asked for again").read_bytes() == b"secret"


def test_equal_files_are_stored_once(tmp_path):
    cache = FileCache(tmp_path)
    assert obtain(cache, "vm-a", b"same").samefile(obtain(cache, "vm-b", b"same", "other key"))
    assert cache.size_bytes() == 4


@pytest.mark.parametrize("size_bytes", [-1, 5, file_cache.BYTES_PER_VM + 1])
def test_a_false_size_leaves_nothing_behind(tmp_path, size_bytes):
    with pytest.raises(BadMessage):
        obtain(FileCache(tmp_path), "vm-a", b"four", size_bytes=size_bytes)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_vm_over_its_share_evicts_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cache, "BYTES_PER_VM", 10)
    cache = FileCache(tmp_path)
    other, first = obtain(cache, "vm-a", b"aaaaaa"), obtain(cache, "vm-b", b"bbbbbb")
    obtain(cache, "vm-b", b"cccccc", "second")
    assert (other.exists(), first.exists(), cache.size_bytes()) == (True, False, 12)
