"""Sends each command to the node that owns its name. A node that fails is skipped, and the others serve on.

valkey-py's cluster client fails a whole pipeline for one node, and waits for a silent one at each call.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

import valkey
from valkey.crc import VALKEY_CLUSTER_HASH_SLOTS, key_slot

from ucm.storage_backends.remote import reason_of
from ucm.storage_backends.remote.valkey_node import Commands, Node, Reply

_Address: TypeAlias = tuple[str, int]

_DEFAULT_PORT = 6379
_MAX_REDIRECTS = 3
_FAULTS = OSError, valkey.ValkeyError


class Cluster:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._nodes: dict[_Address, Node] = {}  # all that it has heard of, the URL's first
        self._owners: list[_Address | None] = []  # by slot, once a node has told them
        self._faults: dict[_Address, str] = {}  # of the skipped nodes. It is replaced, and never changed.
        self._has_holes = False
        self._node((options["host"], options.get("port", _DEFAULT_PORT)))

    @property
    def why_partly_down(self) -> str | None:
        reasons = [f"the node {host}:{port} is skipped, because {why}" for (host, port), why in self._faults.items()]
        return "; ".join(reasons + ["some slots have no node"] * self._has_holes) or None

    def ping(self) -> None:
        """One node that answers is enough."""
        for address in self._owning() - self._faults.keys():
            with self._watching(address) as node:
                node.ping()
                return
        self.probe()

    def probe(self) -> None:
        """After a failover, a skipped node's slots have another owner."""
        self._learn_slots()
        for address in self._faults:
            with self._watching(address) as node:
                node.ping()
                self._set_fault(address, None)

    def run(self, commands: Commands) -> list[Reply | None]:
        """None for each command whose node is skipped."""
        if not self._owners:
            self._learn_slots()
        replies = self._run_on_owners(commands)
        for _ in range(_MAX_REDIRECTS):
            if moved := _refused_with("MOVED ", replies) + _refused_with("CLUSTERDOWN Hash slot not served", replies):
                self._learn_slots()
                for at, reply in zip(moved, self._run_on_owners(commands.only(moved)), strict=True):
                    replies[at] = reply
            for at in _refused_with("ASK ", replies):  # its slot is on its way to that node
                host, _, port = str(replies[at]).split()[2].rpartition(":")
                replies[at] = None
                with self._watching((host or self._options["host"], int(port))) as node:
                    replies[at] = node.run(commands.only([at]), is_redirected=True)[0]
        if _refused_with("CLUSTERDOWN The cluster is down", replies):
            raise ConnectionError("the cluster is down; with cluster-require-full-coverage no, it outlives a node")
        return replies

    def primaries(self) -> Iterator[Any]:
        """A client for each that answers. It raises after the last, if some do not."""
        self.probe()
        addresses, why_partly_down = self._owning() - self._faults.keys(), self.why_partly_down
        yield from (self._node(address).client for address in addresses)
        if why_partly_down:
            raise ConnectionError(why_partly_down)

    def close(self) -> None:
        for node in self._nodes.copy().values():
            node.close()

    def _run_on_owners(self, commands: Commands) -> list[Reply | None]:
        shares, owners = defaultdict[_Address | None, list[int]](list), self._owners
        for at, name in enumerate(commands.names):
            shares[owners[key_slot(name.encode())]].append(at)
        replies: list[Reply | None] = [None] * len(commands.names)
        exchanges = [
            self._exchange(address, commands, share, replies)
            for address, share in shares.items()
            if address and address not in self._faults
        ]
        for _ in ("send", "receive"):  # all nodes work at once
            for exchange in exchanges:
                next(exchange, None)
        return replies

    def _exchange(
        self, address: _Address, commands: Commands, share: list[int], replies: list[Reply | None]
    ) -> Iterator[None]:
        with self._watching(address) as node, node.sending(commands.only(share)) as arriving:
            yield
            for at, reply in zip(share, arriving, strict=True):
                replies[at] = reply

    def _learn_slots(self) -> None:
        """From the first node that answers, so an outage of all others does not lose the cluster."""
        for address in sorted(self._nodes.copy(), key=lambda address: address in self._faults):
            with self._watching(address) as node:
                spans = node.client.execute_command("CLUSTER", "SLOTS")
                break
        else:
            raise ConnectionError(self._faults.get(next(iter(self._nodes)), "no node answers"))
        owners: list[_Address | None] = [None] * VALKEY_CLUSTER_HASH_SLOTS
        for first, last, *members in spans:
            # A node names no host for those that are reached as it is.
            addresses = [((host or b"").decode() or address[0], int(port)) for host, port, *_ in members]
            owners[first : last + 1] = [addresses[0]] * (last + 1 - first)
            for member in addresses:
                self._node(member)
        self._owners, self._has_holes = owners, None in owners
        for unused in self._faults.keys() - self._owning():
            self._set_fault(unused, None)

    def _owning(self) -> set[_Address]:
        return {address for address in set(self._owners) if address}

    def _node(self, address: _Address) -> Node:
        with self._lock:
            if address not in self._nodes:
                self._nodes[address] = Node(self._options | {"host": address[0], "port": address[1]})
            return self._nodes[address]

    @contextlib.contextmanager
    def _watching(self, address: _Address) -> Iterator[Node]:
        """A fault ends the block, and the node is skipped from then on."""
        try:
            yield self._node(address)
        except _FAULTS as error:
            self._set_fault(address, reason_of(error))

    def _set_fault(self, address: _Address, reason: str | None) -> None:
        with self._lock:
            self._faults = {each: why for each, why in (self._faults | {address: reason}).items() if why is not None}


def _refused_with(words: str, replies: list[Reply | None]) -> list[int]:
    return [at for at, reply in enumerate(replies) if isinstance(reply, str) and reply.startswith(words)]
