"""Holds one peer open. For each line "save" or "load" it moves all blocks, and answers with its wall and CPU time."""

import importlib
import json
import os
import sys
import time
from pathlib import Path


def main(driver: str, home: str, folder: str, blocks: int, block_bytes: int, call_blocks: int, options: dict) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # peers log to standard output
    module, _, name = driver.partition(".")
    peer = getattr(importlib.import_module(module), name)(Path(home), Path(folder), blocks, block_bytes, options)
    peer.start()
    expected = peer.fingerprint()
    print(0, 0, file=answers)
    for verb in map(str.strip, sys.stdin):
        if verb == "load":
            peer.zero()
        started_at, cpu_before_s = time.perf_counter(), time.process_time()
        for start in range(0, blocks, call_blocks):
            getattr(peer, verb)(slice(start, start + call_blocks))
        if verb == "save":
            peer.settle()
        seconds, cpu_s = time.perf_counter() - started_at, time.process_time() - cpu_before_s
        if peer.fingerprint() != expected:
            raise RuntimeError("a load gave other bytes than were saved")
        print(seconds, cpu_s, file=answers)
    os._exit(0)  # some peers take many seconds to join their threads


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
