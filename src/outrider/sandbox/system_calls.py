"""The system calls that confined code may make. Landlock decides which files they reach."""

import errno
import fcntl
import os
import socket
import tempfile
import termios

ALLOWED = {
    "memory": "brk mmap munmap mremap mprotect madvise",
    "descriptors": "read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 "
    "pipe pipe2 sendto recvfrom recvmsg getsockname getsockopt sendfile",
    "files": "stat fstat lstat newfstatat statx access faccessat faccessat2 getdents64 readlink "
    "readlinkat getcwd chdir fchdir ftruncate fsync fdatasync unlink unlinkat rmdir rename "
    "renameat renameat2",
    "waiting": "futex nanosleep clock_nanosleep poll ppoll select pselect6 epoll_create1 epoll_ctl "
    "epoll_wait epoll_pwait sched_yield pause wait4 restart_syscall",
    "own signals": "rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack setitimer getitimer alarm",
    "own state": "getpid getppid gettid getuid geteuid getgid getegid getrusage getrlimit times "
    "sched_getaffinity set_robust_list set_tid_address rseq exit exit_group",
    "facts": "clock_gettime clock_getres gettimeofday time getrandom uname sysinfo",
}
CLONE_THREAD = 0x10000


def seccomp_filter() -> bytes:
    """Compile the filter to a BPF program, which the guest can load without libseccomp."""
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)

    def allow(name: str, argument: int, mask: int, *values: int) -> None:
        for value in values:
            condition = seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value)
            rules.add_rule(seccomp.ALLOW, name, condition)

    for name in " ".join(ALLOWED.values()).split():
        rules.add_rule(seccomp.ALLOW, name)
    all_bits = 0xFFFFFFFF
    # Allow threads but not processes. seccomp cannot read clone3's flags, so that call is
    # reported as missing, and glibc falls back on clone.
    allow("clone", 0, CLONE_THREAD, CLONE_THREAD)
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    allow("prlimit64", 0, all_bits, 0)
    allow("socketpair", 1, 0xF, socket.SOCK_STREAM)  # for asyncio; it reaches no other process
    # Other commands could have signals sent to another process.
    allow("fcntl", 1, all_bits, fcntl.F_DUPFD_CLOEXEC, *range(fcntl.F_SETFL + 1))
    allow("ioctl", 1, all_bits, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO)
    for name, argument in ("open", 1), ("openat", 2):
        # Before Linux 6.2, Landlock lets O_TRUNC empty a file that is only readable.
        allow(name, argument, os.O_TRUNC, 0)
        allow(name, argument, os.O_ACCMODE, os.O_WRONLY, os.O_RDWR)
    for name, argument in ("mkdir", 1), ("mkdirat", 2):
        allow(name, argument, 0o700, 0o700)  # so that the fork server can remove it
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
