"""Runs a command where an adbd can reach nobody, and nobody can reach it.

Debian's adbd is a root shell without authentication, on every interface and on vsock. So the
command gets a network namespace with only a loopback, and a seccomp filter that refuses vsock.
Its process and mount namespaces are new too: nothing outlives it, and it may mount what a phone has.

    python -m tests.support.confined COMMAND...
"""

import ctypes
import errno
import fcntl
import os
import platform
import socket
import struct
import sys

UNAVAILABLE = 77
"""The exit status if a guard cannot be set up. The command has not started then."""
ENV = {"ADB_MDNS": "0", "ADB_EMU": "0", "ADB_USB": "0"}
_NET, _PID, _MOUNT, _USER = 0x40000000, 0x20000000, 0x20000, 0x10000000
_CALLS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
_IO_URING_SETUP = 425
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source, target, kind=None, flags=0):
    texts = (text and os.fsencode(text) for text in (source, target, kind))
    _checked(_libc.mount(*texts, ctypes.c_ulong(flags), None))


def _refuse_vsock():
    architecture, socket_call = _CALLS[platform.machine()]
    load, equal, at_least, end = 0x20, 0x15, 0x35, 0x06
    rules = [
        (load, 0, 0, 4),
        (equal, 0, 7, architecture),
        (load, 0, 0, 0),
        (at_least, 5, 0, 0x40000000),  # x32's numbers
        (equal, 4, 0, _IO_URING_SETUP),  # it can make sockets too
        (equal, 0, 2, socket_call),
        (load, 0, 0, 16),
        (equal, 1, 0, socket.AF_VSOCK),
        (end, 0, 0, 0x7FFF0000),
        (end, 0, 0, 0x50000 | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    zero = ctypes.c_ulong(0)
    _checked(_libc.prctl(38, ctypes.c_ulong(1), zero, zero, zero))  # no new privileges
    _checked(_libc.prctl(22, ctypes.c_ulong(2), program, zero, zero))


def is_confined():
    """Whether both guards hold for this process. It looks, and connects to nothing."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not os.environ.get("CONFINED"):
        return False
    try:
        socket.socket(socket.AF_VSOCK).close()
    except PermissionError:
        return ENV.items() <= os.environ.items()
    except OSError:
        pass
    return False


def _confine():
    user, group = os.geteuid(), os.getegid()
    _checked(_libc.unshare(_NET | _PID | _MOUNT | (_USER if user else 0)))
    maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
    for name, text in maps.items() if user else ():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    _libc.prctl(1, ctypes.c_ulong(9))  # with its parent dies this process, and with it all others
    mount(None, "/", flags=0x44000)  # private, recursively
    mount("proc", "/proc", "proc")
    with socket.socket() as any_:
        fcntl.ioctl(any_, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # up
    _refuse_vsock()
    os.environ.update(ENV, CONFINED="1")
    for name in [name for name in os.environ if name.startswith(("ANDROID_", "ADB_SERVER"))]:
        del os.environ[name]


def main(command):
    try:
        _confine()
        if not is_confined():
            raise OSError("a guard does not hold")
    except (OSError, KeyError) as error:
        print(f"adbd cannot be confined here: {error!r}", file=sys.stderr)
        sys.exit(UNAVAILABLE)
    child = os.spawnvp(os.P_NOWAIT, command[0], command)
    while (ended := os.wait())[0] != child:  # the first process reaps every orphan
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    main(sys.argv[1:])
