"""Rebuild CRIU's images for one copy.

Only registers, memory and signal state come from the guest. Identity, credentials, limits and every file are the
host's own words, and each file is a descriptor that the host hands to CRIU.
"""

import bisect
import itertools
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from seamless.linux.libc import PAGE_BYTES
from seamless.linux.ptrace import INTERRUPTED, NO_CALL, RESTART_SYSCALL, SYSCALL_INSTRUCTION, USER_CODE, USER_DATA
from seamless.protocol import criu_schemas as schemas
from seamless.protocol import criu_wire as wire
from seamless.protocol.criu_schemas import (
    ANONYMOUS,
    FILE_PRIVATE,
    HEAP,
    MAP_GROWSDOWN,
    MAP_NORESERVE,
    REGULAR,
    STACK,
    VDSO,
    VSYSCALL,
    VVAR,
)
from seamless.protocol.criu_wire import Magic, Message
from seamless.protocol.errors import BadMessage
from seamless.protocol.state import ProcessImage, Rseq, Span

NOBODY = 65534
MOST_THREADS = 1024
MOST_DESCRIPTORS = 16384
MOST_MAPPINGS = 4096
PAGES_IMAGE = "pages-1.img"

_USER_SPACE_END = 1 << 47
_PAGE_PRESENT = 4
# Unknown fields are skipped one by one, so padding would cost seconds. Each of these is well above what CRIU writes.
_THREAD_BYTES, _MAPPING_BYTES, _PAGE_RUN_BYTES, _SPARE_BYTES = 6144, 128, 48, 1 << 16
_X86_64 = _ALIVE = _REGULAR_FILE = 1
_LOCK_SKIP = 2
_ROOT_ID = 1
_VECTOR_FEATURES = 0b1110_0111


@dataclass(frozen=True)
class Rebuilt:
    images: dict[str, bytes]  # by file name; the pages are not among them
    brk: int
    vdso: Span
    rseqs: tuple[Rseq, ...]  # The images have none: with one, the guest could divert the calls that confine the copy.


def inherited_name(descriptor: int) -> str:
    return f"inherited/{descriptor}"


def rebuild(process: ProcessImage, pid: int, files: Mapping[int, int], descriptors: Mapping[int, int]) -> Rebuilt:
    """`files` gives one of our descriptors for each mapping's start, and `descriptors` for each of the copy's."""
    if not 0 < len(process.tids) == len(process.identity.tids) == len(process.cores) <= MOST_THREADS:
        raise BadMessage(f"it has more than {MOST_THREADS} threads, or they are described wrongly")
    if not files or not all(0 <= number < MOST_DESCRIPTORS for number in descriptors):
        raise BadMessage(f"it maps no file, or has a descriptor above {MOST_DESCRIPTORS}")
    _check_sizes(process)
    ids = {descriptor: number for number, descriptor in enumerate({*files.values(), *descriptors.values()}, 2)}
    mm = _mm(process, {start: ids[descriptor] for start, descriptor in files.items()})
    threads = list(range(pid, pid + len(process.cores)))
    namespaces = dict.fromkeys(schemas.IDS, 1)
    own = {**namespaces, "vm": 2, "files": 2, "fs": 2, "sighand": 2}
    inventory = {"img_version": 2, "fdinfo_per_id": 1, "root_ids": namespaces, "ns_per_id": 1}
    table = [{"id": ids[ours], "flags": 0, "type": _REGULAR_FILE, "fd": fd} for fd, ours in sorted(descriptors.items())]
    known = [_file(_ROOT_ID, "/"), *(_file(number, f"/{inherited_name(ours)}") for ours, number in ids.items())]

    def one(magic: Magic, schema: wire.Schema, *messages: Message) -> bytes:
        return wire.image(magic, (wire.encode(schema, message) for message in messages))

    images = {
        "inventory.img": one(
            Magic.INVENTORY, schemas.INVENTORY, {**inventory, "network_lock_method": _LOCK_SKIP, "plugins": {}}
        ),
        "pstree.img": one(
            Magic.PSTREE, schemas.PSTREE, {"pid": pid, "ppid": 0, "pgid": pid, "sid": pid, "threads": threads}
        ),
        f"ids-{pid}.img": one(Magic.IDS, schemas.IDS, own),
        f"fs-{pid}.img": one(Magic.FS, schemas.FS, {"cwd_id": _ROOT_ID, "root_id": _ROOT_ID}),
        "files.img": one(Magic.FILES, schemas.FILE, *known),
        "fdinfo-2.img": one(Magic.FDINFO, schemas.FDINFO, *table),
        f"mm-{pid}.img": one(Magic.MM, schemas.MM, mm),
        f"pagemap-{pid}.img": wire.image(Magic.PAGEMAP, _pagemap(process, mm["vmas"])),
    }
    rseqs = []
    for tid, image in zip(threads, process.cores, strict=True):
        core = _core(image, process.name, tid == pid)
        rseqs.append(Rseq(*map(core["thread_core"].pop("rseq", {}).get, schemas.RSEQ, (0, 0, 0))))
        images[f"core-{tid}.img"] = one(Magic.CORE, schemas.CORE, core)
    vdso = next((Span(area["start"], area["end"]) for area in mm["vmas"] if area["status"] & VDSO), Span(0, 0))
    return Rebuilt(images, mm["brk"], vdso, tuple(rseqs))


def _check_sizes(process: ProcessImage) -> None:
    if len(process.mm) > MOST_MAPPINGS * _MAPPING_BYTES:
        raise BadMessage(f"it has more than {MOST_MAPPINGS} mappings")
    if sum(map(len, process.cores)) > _SPARE_BYTES + len(process.cores) * _THREAD_BYTES:
        raise BadMessage("the checkpoint of its threads is too large")
    if len(process.pagemap) > _SPARE_BYTES + process.pages_bytes // PAGE_BYTES * _PAGE_RUN_BYTES:
        raise BadMessage("its checkpoint is damaged: the page map does not match the pages")


def _file(number: int, name: str) -> Message:
    owner = {"uid": 0, "euid": 0, "signum": 0, "pid_type": 0, "pid": 0}
    entry = {"id": number, "flags": 0, "pos": -1, "fown": owner, "name": name.encode()}
    return {"type": _REGULAR_FILE, "id": number, "reg": entry}


def _core(image: bytes, name: str, leader: bool) -> Message:
    core = wire.first_entry(Magic.CORE, schemas.GUEST_CORE, image)
    info = core["thread_info"]
    registers, fpu = info["gpregs"], info["fpregs"]
    if registers["cs"] != USER_CODE or ("tc" in core) != leader:
        raise BadMessage("it is not a 64-bit process, or its threads are described wrongly")
    if (len(fpu["st_space"]), len(fpu["xmm_space"]), len(info["tls"])) != (32, 64, 3):
        raise BadMessage("its checkpoint lacks some registers")
    registers.update(ss=USER_DATA, ds=0, es=0, fs=0, gs=0)
    info["tls"] = [
        {**dict.fromkeys(entry, 0), "entry": 12 + number, "read_exec_only": 1, "not_present": 1}
        for number, entry in enumerate(info["tls"])
    ]
    if "xsave" in fpu:
        fpu["xsave"]["xstate_bv"] &= _VECTOR_FEATURES
    # CRIU makes a timed wait return EINTR, which the original would never have seen.
    if registers["ax"] in INTERRUPTED and registers["orig_ax"] not in (NO_CALL, RESTART_SYSCALL):
        registers.update(ax=registers["orig_ax"], ip=registers["ip"] - len(SYSCALL_INSTRUCTION))

    credentials: Message = dict.fromkeys(("uid", "gid", "euid", "egid", "suid", "sgid", "fsuid", "fsgid"), NOBODY)
    credentials.update(dict.fromkeys(("cap_inh", "cap_prm", "cap_eff", "cap_bnd"), (0, 0)), secbits=0, no_new_privs=1)
    core["thread_core"].update(creds=credentials, signals_p={})
    if leader:
        if len(core["tc"]["sigactions"]) != 62:
            raise BadMessage("its checkpoint lacks some signal handlers")
        comm = name.encode("ascii", "replace").replace(b"\0", b"?")[:15]
        core["tc"].update(task_state=_ALIVE, exit_code=0, personality=0, flags=0, comm=comm, signals_s={})
        core["tc"]["rlimits"] = {"rlimits": []}  # The container's own stay in force.
    return {"mtype": _X86_64, **core}


def _mm(process: ProcessImage, file_ids: Mapping[int, int]) -> Message:
    mm = wire.first_entry(Magic.MM, schemas.GUEST_MM, process.mm)
    if len(mm["vmas"]) + len(process.shared) > MOST_MAPPINGS:
        raise BadMessage(f"it has more than {MOST_MAPPINGS} mappings")
    blank = {"pgoff": 0, "shmid": 0, "fd": -1}
    # What was shared becomes inaccessible, so that a touch stops the copy.
    areas: list[Message] = [
        {**blank, "start": span.start, "end": span.end, "prot": 0, "status": REGULAR | ANONYMOUS, "flags": 0}
        for span in process.shared
    ]
    for vma in mm["vmas"]:
        if vma["status"] & VSYSCALL:
            continue
        area = {**blank, "start": vma["start"], "end": vma["end"], "prot": vma["prot"] & 7}
        area["flags"] = vma["flags"] & (MAP_GROWSDOWN | MAP_NORESERVE)
        if vma["start"] in file_ids:
            area.update(status=REGULAR | FILE_PRIVATE, shmid=file_ids[vma["start"]], pgoff=vma["pgoff"], fdflags=0)
        elif vma["status"] & ANONYMOUS:
            area["status"] = REGULAR | ANONYMOUS | vma["status"] & (STACK | VDSO | HEAP | VVAR)
        else:
            raise BadMessage(f"its mapping at {vma['start']:#x} is of a kind that cannot be copied")
        areas.append(area)
    areas.sort(key=lambda area: area["start"])
    edges = [0, *(area[edge] for area in areas for edge in ("start", "end")), _USER_SPACE_END]
    aligned = not any(edge % PAGE_BYTES for edge in edges)
    if not aligned or edges != sorted(edges) or any(area["start"] == area["end"] for area in areas):
        raise BadMessage("its mappings overlap, or lie outside user space")
    for area in areas:
        area["flags"] |= mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if area["status"] & ANONYMOUS else 0)
    return {**mm, "vmas": areas, "exe_file_id": file_ids[min(file_ids)], "dumpable": 0}


def _pagemap(process: ProcessImage, areas: list[Message]) -> Iterator[bytes]:
    yield wire.encode(schemas.PAGEMAP_HEAD, {"pages_id": 1})
    starts: list[int] = []
    ends: list[int] = []
    for area in areas:  # A run of pages may go on into the next mapping.
        if ends and ends[-1] == area["start"]:
            ends[-1] = area["end"]
        else:
            starts.append(area["start"])
            ends.append(area["end"])
    total_bytes = position = 0
    for entry in itertools.islice(wire.entries(Magic.PAGEMAP, process.pagemap), 1, None):
        run = wire.decode(schemas.PAGEMAP_ENTRY, entry)
        size, within = run["nr_pages"] * PAGE_BYTES, bisect.bisect_right(starts, run["vaddr"]) - 1
        if run["vaddr"] % PAGE_BYTES or run["vaddr"] < position or within < 0 or run["vaddr"] + size > ends[within]:
            raise BadMessage("its checkpoint is damaged: pages lie outside its mappings")
        if not size:
            raise BadMessage("its checkpoint is damaged: the page map has an empty run")
        position, total_bytes = run["vaddr"] + size, total_bytes + size
        yield wire.encode(schemas.PAGEMAP_ENTRY, {**run, "flags": _PAGE_PRESENT})
    if total_bytes != process.pages_bytes:
        raise BadMessage("its checkpoint is damaged: the page map does not match the pages")
