"""Python imports this before any program of a `preloaded` test. It hands the programs below to the servers."""

import os
import sys

# The server for each program, or for one of its commands.
_SERVERS = {
    "dvc": "dvc",
    "lmloom": "stage",
    "lmloom run": "flow",
    "lmloom sweep": "flow",
    "lmloom up": None,  # Its tests look at its descendants.
    "lmloom.flows.dvc.python_api": "dvc",
    "lmloom.trainer.launch.agent": "stage",
    "lmloom.trainer.launch.worker": "stage",
}


def _stand_in(address, arguments):
    """`signal` and `socket` would take a third of this process's time to import, so it uses what they wrap."""
    import _signal as signal
    import _socket as socket
    import marshal
    from array import array

    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    connection.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [0, 1, 2]))])
    connection.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd())))  # noqa: PTH109
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: connection.sendall(bytes([number])))
    status = int(connection.recv(16))
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


_arguments = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]  # torchrun adds the -u.
if (_address := os.environ.get("TESTS_PRELOADING_SOCKET")) and _arguments:
    _program = _arguments[1] if _arguments[0] == "-m" else _arguments[0].rpartition("/")[2]
    if _program == "lmloom.flows.warm":  # A run then starts its children as programs, and the servers here have them.
        os._exit(0)
    if _server := _SERVERS.get(" ".join([_program, *_arguments[1:2]]), _SERVERS.get(_program)):
        _stand_in(f"{_address}-{_server}", _arguments)
