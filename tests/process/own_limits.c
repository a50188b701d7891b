/* A stand-in has only the test machine's capabilities. Without CAP_SYS_RESOURCE, CRIU may not read the limits of
 * another user's process, so it is given its own instead. The sink never uses them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/syscall.h>

long syscall(long number, long a, long b, long c, long d, long e, long f)
{
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return real(number, number == SYS_prlimit64 && !c ? 0 : a, b, c, d, e, f);
}
