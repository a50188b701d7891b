"""The allow-list: every entry and field of CRIU's images that a copy is restored from."""

from __future__ import annotations

from seamless.protocol.criu_wire import Field, Schema

_MANY = 1 << 16
# A mapping's status, and those of its flags that a copy keeps.
REGULAR, STACK, VSYSCALL, VDSO, HEAP, FILE_PRIVATE, ANONYMOUS, VVAR = 1, 2, 4, 8, 32, 64, 512, 4096
MAP_GROWSDOWN, MAP_NORESERVE = 0x100, 0x4000


def _numbers(names: str, first: int = 1) -> dict[str, Field]:
    return {name: Field(number) for number, name in enumerate(names.split(), first)}


def _optional(number: int, kind: type[int] | Schema = int) -> Field:
    return Field(number, kind, required=False)


REGISTERS = _numbers(
    "r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di orig_ax ip cs flags sp ss fs_base gs_base ds es fs gs"
)
_XSAVE = {
    "xstate_bv": Field(1),
    "ymmh_space": Field(2, most=64),
    "opmask_reg": Field(5, most=8),
    "zmm_upper": Field(6, most=64),
    "hi16_zmm": Field(7, most=128),
}
FPU = {
    **_numbers("cwd swd twd fop rip rdp mxcsr mxcsr_mask"),
    "st_space": Field(9, most=32),
    "xmm_space": Field(10, most=64),
    "xsave": _optional(13, _XSAVE),
}
TLS = _numbers("entry base limit seg_32bit contents_h contents_l read_exec_only in_pages not_present usable")
_THREAD_INFO = {
    "clear_tid_addr": Field(1),
    "gpregs": Field(2, REGISTERS),
    "fpregs": Field(3, FPU),
    "tls": Field(4, TLS, most=3),
}
INTERVAL = _numbers("isec iusec vsec vusec")
TIMERS = {"real": Field(1, INTERVAL), "virt": Field(2, INTERVAL), "prof": Field(3, INTERVAL)}
ACTION = _numbers("sigaction flags restorer mask")
_TASK = {
    "blk_sigset": Field(5),
    "timers": Field(7, TIMERS),
    "sigactions": Field(15, ACTION, most=62),
}
RSEQ = _numbers("abi_pointer abi_size signature")
_THREAD = {
    **_numbers("futex_rla futex_rla_len"),
    "blk_sigset": _optional(6),
    "sas": _optional(7, _numbers("ss_sp ss_size ss_flags")),
    "rseq": _optional(15, RSEQ),
}
_VMA = _numbers("start end pgoff shmid prot flags status fd")

# Taken from the guest.
GUEST_CORE = {"thread_info": Field(2, _THREAD_INFO), "tc": _optional(3, _TASK), "thread_core": Field(5, _THREAD)}
GUEST_MM = {
    **_numbers("start_code end_code start_data end_data start_stack start_brk brk"),
    **_numbers("arg_start arg_end env_start env_end", 8),
    "vmas": Field(14, _VMA, most=_MANY),
}
PAGEMAP_ENTRY = {**_numbers("vaddr nr_pages"), "flags": _optional(4)}

# Written for CRIU: the above, and what the host decides.
_CREDENTIALS = {
    **_numbers("uid gid euid egid suid sgid fsuid fsgid"),
    **{name: Field(number, most=2) for number, name in enumerate(("cap_inh", "cap_prm", "cap_eff", "cap_bnd"), 9)},
    "secbits": Field(13),
    "no_new_privs": Field(18),
}
_OWN_TASK = {
    **_TASK,
    **_numbers("task_state exit_code personality flags"),
    "comm": Field(6, bytes),
    "rlimits": Field(8, {"rlimits": Field(1, _numbers("cur max"), most=16)}),
    "signals_s": Field(10, {}),
}
CORE = {
    **GUEST_CORE,
    "mtype": Field(1),
    "tc": Field(3, _OWN_TASK),
    "thread_core": Field(5, {**_THREAD, "signals_p": Field(9, {}), "creds": Field(10, _CREDENTIALS)}),
}
MM = {
    **GUEST_MM,
    "exe_file_id": Field(12),
    "vmas": Field(14, {**_VMA, "fdflags": Field(10)}, most=_MANY),
    "dumpable": Field(15),
}
PAGEMAP_HEAD = _numbers("pages_id")
IDS = _numbers("vm files fs sighand pid_ns net_ns ipc_ns uts_ns mnt_ns user_ns cgroup_ns time_ns")
INVENTORY = {
    **_numbers("img_version fdinfo_per_id"),
    "root_ids": Field(3, IDS),
    "ns_per_id": Field(4),
    "network_lock_method": Field(11),
    "plugins": Field(12, {}),
}
PSTREE = {**_numbers("pid ppid pgid sid"), "threads": Field(5, most=_MANY)}
FS = _numbers("cwd_id root_id")
FDINFO = _numbers("id flags type fd")
_REGULAR_FILE = {
    **_numbers("id flags pos"),
    "fown": Field(5, _numbers("uid euid signum pid_type pid")),
    "name": Field(6, bytes),
}
FILE = {**_numbers("type id"), "reg": Field(3, _REGULAR_FILE)}
