"""Whether a guest's programs can run on this machine's CPU."""

from collections.abc import Collection

# Instructions that programs choose at start-up, by /proc/cpuinfo's names.
_INSTRUCTIONS = frozenset(
    "pni ssse3 sse4_1 sse4_2 sse4a popcnt abm movbe aes pclmulqdq sha_ni vaes vpclmulqdq gfni rdrand rdseed rdtscp "  # noqa: SIM905
    "rdpid adx bmi1 bmi2 f16c fma fma4 xop tbm avx avx2 avx_vnni xsave xsavec xsaveopt fsgsbase rtm cx16".split()
)


def cpu_obstacle(guest: Collection[str], host: Collection[str]) -> str:
    used = {flag for flag in guest if flag in _INSTRUCTIONS or flag.startswith(("avx512", "amx_"))}
    if missing := sorted(used - set(host)):
        return f"its copy's CPU lacks {', '.join(missing[:5])}, which the guest's has"
    # glibc sizes a stack buffer for the guest's registers, and plain XSAVE fills it with all that the CPU has.
    wider = [flag for flag in ("avx", "avx512f") if flag in host and flag not in guest]
    if wider and "xsave" in guest and "xsavec" not in guest:
        return f"its copy's CPU has {wider[0]} registers that the guest has no room for; use host-passthrough"
    return ""
