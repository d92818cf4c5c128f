"""The process that `launch` starts. It reads its settings from standard input, and answers with one line."""

import json
import os
import sys

from ucm.base.errors import FolderError, UCMError
from ucm.base.settings import Settings, read_settings
from ucm.daemon.protocol.address import parse_address
from ucm.daemon.server import process
from ucm.daemon.server.sockets import AddressInUseError


def main() -> None:
    given = {name: value for name, value in json.load(sys.stdin).items() if value != getattr(Settings, name)}
    if os.fork():  # engines kill their descendants at exit, and other engines may still need this one
        return
    for name in [name for name in os.environ if name.startswith("UCM_")]:
        del os.environ[name]
    settings = read_settings(given)
    log_path = parse_address("listen", settings.listen).path + ".log"
    os.chdir("/")

    def detach() -> None:
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        os.dup2(log, sys.stderr.fileno())
        print("\nlistening", flush=True)
        os.dup2(log, sys.stdout.fileno())  # the engine reads until the pipe closes

    try:
        process.run(settings, on_listening=detach)
    except AddressInUseError:
        print("\ntaken")
    except (UCMError, OSError) as error:
        is_held = isinstance(error, FolderError) and "in use" in str(error)
        hint = ". If that is `ucm serve`, give its `address` in place of the sizes" * is_held
        print("\n" + " ".join(str(error).splitlines()) + hint)


if __name__ == "__main__":
    main()
