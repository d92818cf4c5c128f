"""The process that `launch` starts. It reads its settings from standard input, and answers with one line.

Its arguments are none, or the process id and the release of a daemon to replace.
"""

import contextlib
import json
import os
import sys

from ucm.base.errors import FolderError, UCMError
from ucm.base.settings import Settings, read_settings
from ucm.base.sizes import MIB
from ucm.daemon.protocol.address import parse_address
from ucm.daemon.protocol.finding import is_marked
from ucm.daemon.protocol.releases import is_older
from ucm.daemon.server import process
from ucm.daemon.server.sockets import AddressInUseError
from ucm.daemon.server.succession import Predecessor

_ROTATE_BYTES = 8 * MIB


def main(arguments: list[str]) -> None:
    given = {name: value for name, value in json.load(sys.stdin).items() if value != getattr(Settings, name)}
    if os.fork():  # engines kill their descendants at exit, and other engines may still need this one
        return
    for name in [name for name in os.environ if name.startswith("UCM_")]:
        del os.environ[name]
    # Not the key's file, which is absolute if it exists. Otherwise it may be the key itself, which no error may show.
    files = [name for name in given if name.endswith("_file") and name != "encryption_key_file"]
    given |= {name: os.path.abspath(given[name]) for name in files}
    settings = read_settings(given)
    address, predecessor = parse_address("listen", settings.listen), None
    if arguments and is_older(arguments[1]):  # what is installed now need not be what the engine runs
        predecessor = Predecessor(address, int(arguments[0]))
    os.chdir("/")

    def detach() -> None:
        log = _open_log(address.path + ".log")
        os.dup2(log, sys.stderr.fileno())
        print("\nlistening", flush=True)
        os.dup2(log, sys.stdout.fileno())  # the engine reads until the pipe closes

    try:
        process.run(settings, predecessor, on_listening=detach)
    except AddressInUseError:
        print("\ntaken")
    except (UCMError, OSError) as error:
        is_held = isinstance(error, FolderError) and "in use" in str(error)
        if is_held and any(map(is_marked, settings.disk_path)):  # by a daemon that has not left its address yet
            print("\ntaken")
        else:
            hint = ". If that is a daemon, give its `address` in place of the sizes" * is_held
            print("\n" + " ".join(str(error).splitlines()) + hint)


def _open_log(path: str) -> int:
    """The last daemon's lines stay, since they say why it ended."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.getsize(path) > _ROTATE_BYTES:
            os.replace(path, path + ".1")
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)


if __name__ == "__main__":
    main(sys.argv[1:])
