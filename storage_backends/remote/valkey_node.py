"""One Valkey server. valkey-py makes the connections, and replies are read here, straight into their places."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import valkey

from ucm.base.sizes import KIB

_SEND_BYTES = 256 * KIB  # a socket's timeout covers a whole send, and is meant for silence alone
_READ_AHEAD_BYTES = 16 * KIB  # what lands here is copied once more
_MAX_LINE_BYTES = 64 * KIB


class Command(NamedTuple):
    """Its second word is a name. Its reply is a number, a status, an error, or bytes that fit `place`."""

    words: tuple[str | int | memoryview, ...]
    place: memoryview | None = None


Reply: TypeAlias = int | str  # a number, how many bytes came, 1 for a status; or an error's text


class Node:
    """By itself it has the calls of a cluster, and any fault is one of the whole remote."""

    why_partly_down = None

    def __init__(self, options: dict[str, Any]) -> None:
        self._pool: Any = valkey.ConnectionPool(**options)
        self.client: Any = valkey.Valkey.from_pool(self._pool)

    def ping(self) -> None:
        self.client.ping()

    probe = ping

    def primaries(self) -> Iterator[Any]:
        yield self.client

    def close(self) -> None:
        self.client.close()

    @contextlib.contextmanager
    def sending(self, commands: Sequence[Command]) -> Iterator[Iterator[Reply]]:
        """Sends all commands, and gives their replies, which must all be taken."""
        connection = self._pool.get_connection("")
        try:
            connection.send_packed_command(_packed(commands))
            # Its own parsers copy each value three times, with the GIL held.
            with connection._sock.makefile("rb", _READ_AHEAD_BYTES) as stream:  # noqa: SLF001
                yield (_reply(stream, command.place) for command in commands)
        except BaseException:
            connection.disconnect()
            raise
        finally:
            self._pool.release(connection)

    def run(self, commands: Sequence[Command]) -> list[Reply]:
        with self.sending(commands) as replies:
            return list(replies)


def _packed(commands: Sequence[Command]) -> Iterator[bytes | memoryview]:
    text = []
    for words, _ in commands:
        text.append(f"*{len(words)}\r\n")
        for word in words:
            if isinstance(word, memoryview):
                yield f"{''.join(text)}${len(word)}\r\n".encode()
                yield from (word[at : at + _SEND_BYTES] for at in range(0, len(word), _SEND_BYTES))
                text = ["\r\n"]
            else:
                text.append(f"${len(str(word))}\r\n{word}\r\n")  # all ASCII
    yield "".join(text).encode()


def _reply(stream: BinaryIO, place: memoryview | None) -> Reply:
    line = stream.readline(_MAX_LINE_BYTES)
    if not line.endswith(b"\r\n"):
        raise ConnectionError("the server closed the connection")
    kind, rest = line[:1], line[1:-2]
    if kind == b"$" and place is not None and 0 <= (size_bytes := int(rest)) <= len(place):
        if stream.readinto(place[:size_bytes]) < size_bytes or stream.read(2) != b"\r\n":  # type: ignore[attr-defined]
            raise ConnectionError("the server closed the connection")
        return size_bytes
    if kind == b":":
        return int(rest)
    if kind == b"+":
        return 1
    if kind == b"-":
        return rest.decode(errors="replace")
    raise ConnectionError("the server's reply is not what was asked for")
