"""Valkey, through the fastest client that was found for it: LMCache's, in C++."""

import torch  # noqa: F401 - the client links against it
from driver import NativeClientDriver, free_port
from lmcache.lmcache_redis import LMCacheRedisClient


class Tcp(NativeClientDriver):
    def start(self) -> None:
        port = free_port()
        self.serve(port, self.home / "conda/bin/valkey-server", "--bind", "127.0.0.1", "--port", port, "--save", "")
        self.client = LMCacheRedisClient("127.0.0.1", port, self.options["connections"], "", "")
        self.keys = [f"block-{number}" for number in range(self.count)]
