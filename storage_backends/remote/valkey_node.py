"""One Valkey server. valkey-py makes the connections, and replies are read here, straight into their places."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import valkey

from ucm.base.sizes import KIB

_SEND_BYTES = 256 * KIB  # a socket's timeout covers a whole send, and is meant for silence alone
_WINDOW_BYTES = 512 * KIB  # the server copies each reply that it owes, and is faster while those fit its cache
_READ_AHEAD_BYTES = 256 * KIB  # copying once more, in the cache, costs less than a system call for each value
_MAX_LINE_BYTES = 64 * KIB
_NO_PLACE = memoryview(bytearray())


class Commands(NamedTuple):
    """One for each name: the verb, the name, its value if there are values, and the arguments."""

    verb: str
    names: Sequence[str]
    arguments: tuple[str | int, ...] = ()
    values: Sequence[memoryview] = ()
    places: Sequence[memoryview] = ()  # for replies that are bytes

    def only(self, chosen: list[int]) -> "Commands":
        names = [self.names[at] for at in chosen]
        values, places = ([column[at] for at in chosen] if column else [] for column in (self.values, self.places))
        return Commands(self.verb, names, self.arguments, values, places)

    def windows(self) -> list["Commands"]:
        """In parts whose replies take about _WINDOW_BYTES."""
        if not self.places:
            return [self]
        step = max(1, _WINDOW_BYTES // len(self.places[0]))
        return [
            Commands(self.verb, self.names[at : at + step], self.arguments, places=self.places[at : at + step])
            for at in range(0, len(self.names), step)
        ]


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
    def sending(self, commands: Commands, is_redirected: bool = False) -> Iterator[Iterator[Reply]]:
        """Sends the first commands at once, and the rest as their replies are taken. All of those must be."""
        connection, windows = self._pool.get_connection(""), commands.windows()
        try:
            if is_redirected:  # it lets the next command reach a slot that is on its way here
                connection.send_command("ASKING")
                connection.read_response()
            connection.send_packed_command(_packed(windows[0]))
            # Its own parsers copy each value three times, with the GIL held.
            with connection._sock.makefile("rb", _READ_AHEAD_BYTES) as stream:  # noqa: SLF001
                yield _replies(connection, stream, windows)
        except BaseException:
            connection.disconnect()
            raise
        finally:
            self._pool.release(connection)

    def run(self, commands: Commands, is_redirected: bool = False) -> list[Reply]:
        with self.sending(commands, is_redirected) as replies:
            return list(replies)


def _packed(commands: Commands) -> Iterator[bytes | memoryview]:
    start = f"*{2 + bool(commands.values) + len(commands.arguments)}\r\n{_word(commands.verb)}"
    end = "".join(_word(str(argument)) for argument in commands.arguments)
    if not commands.values:
        yield "".join([start + _word(name) + end for name in commands.names]).encode()
        return
    earlier_end = ""
    for name, value in zip(commands.names, commands.values, strict=True):
        yield f"{earlier_end}{start}{_word(name)}${len(value)}\r\n".encode()
        yield from (value[at : at + _SEND_BYTES] for at in range(0, len(value), _SEND_BYTES))
        earlier_end = f"\r\n{end}"
    yield earlier_end.encode()


def _word(ascii_text: str) -> str:
    return f"${len(ascii_text)}\r\n{ascii_text}\r\n"


def _replies(connection: Any, stream: BinaryIO, windows: list[Commands]) -> Iterator[Reply]:
    """The first window has been sent. The server works on the next while each is read."""
    for window, following in itertools.zip_longest(windows, windows[1:]):
        if following:
            connection.send_packed_command(_packed(following), check_health=False)  # a PING would take a reply
        for place in window.places or [_NO_PLACE] * len(window.names):
            yield _reply(stream, place)


def _reply(stream: BinaryIO, place: memoryview) -> Reply:
    line = stream.readline(_MAX_LINE_BYTES)
    if not line.endswith(b"\r\n"):
        raise ConnectionError("the server closed the connection")
    kind, rest = line[:1], line[1:-2]
    if kind == b"$" and 0 <= (size_bytes := int(rest)) <= len(place):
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
