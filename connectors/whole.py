"""Names weights by the whole that their ranks make up, so that the name is the same however they are split.

A weight's checksum is the sum of its words, each times a factor of its place in the whole. So ranks can add theirs up.
Each rank makes a reading of its parts, and anyone who has all the readings can join them.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from ucm.base.errors import UnsupportedModelError
from ucm.base.keys import digest_of
from ucm.base.sizes import MIB
from ucm.connectors.cuts import Cut, Placed, uncut
from ucm.connectors.fingerprint import plain_parts

_PIECE_BYTES = MIB  # on a CPU, four times this ran at half the speed
_DEVICE_PIECE_BYTES = 8 * MIB  # scratch memory is up to nine times this
_SUMS = 1 << 64  # they wrap, so their order does not matter

_Box = tuple[tuple[int, int], ...]  # for each axis, a start in the whole and a length


def read(
    models: Sequence[torch.nn.Module], place: Callable[[torch.nn.Module], Iterable[Placed]], facts: Mapping[str, bytes]
) -> bytes:
    """This rank's reading. A tensor that no layer places must be the same on all ranks that have it, as must a fact."""
    labels: list[tuple[str, list[int], _Box]] = []
    sums = []
    for number, model in enumerate(models):
        # By identity, since wrappers and tied layers list a tensor again.
        placed = {id(tensor): cuts for module in model.modules() for tensor, cuts in place(module)}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor):
                for label, shape, box, part in _parts(name, tensor, placed.get(id(tensor))):
                    labels.append((f"{label} of model {number}" if number else label, shape, box))
                    sums.append(_checksum(part, [start for start, _ in box]))
    entries = [[*label, int(total)] for label, total in zip(labels, sums, strict=True)]
    entries += [[name, [], [], int.from_bytes(digest_of(fact)[:8])] for name, fact in facts.items()]
    return json.dumps(entries).encode()


def merged(readings: Iterable[bytes]) -> bytes:
    """One reading that stands for those of several ranks."""
    return json.dumps([entry for reading in readings for entry in json.loads(reading)]).encode()


def join(readings: Iterable[bytes]) -> bytes:
    """32 bytes. A change goes unnoticed with a chance of 2**-32 or less, unless it was built to."""
    wholes: dict[tuple[str, tuple[int, ...]], dict[_Box, int]] = defaultdict(dict)
    for reading in readings:
        if not reading:
            raise UnsupportedModelError("a rank has no reading")
        for label, shape, box, total in json.loads(reading):
            if wholes[label, tuple(shape)].setdefault(tuple(map(tuple, box)), total) != total:
                raise UnsupportedModelError(f"the ranks differ in {label}, and UCM does not know how it is split")
    described = []
    for (label, shape), parts in sorted(wholes.items()):
        if sum(math.prod(length for _, length in box) for box in parts) != math.prod(shape):
            raise UnsupportedModelError(f"the ranks' parts of {label} do not make up the whole")
        described.append([label, shape, sum(parts.values()) % _SUMS])
    return digest_of(b"whole", json.dumps(described).encode())


def _parts(
    name: str, tensor: torch.Tensor, cuts: tuple[Cut, ...] | None
) -> Iterator[tuple[str, list[int], _Box, torch.Tensor]]:
    for plain_name, plain in plain_parts(name, tensor):
        if cuts and plain_name != name:
            raise UnsupportedModelError(f"{name} is a {type(tensor).__name__}, whose rows and columns UCM cannot find")
        own_cuts = cuts or uncut(plain.shape)
        shape = [cut.whole_length for cut in own_cuts]
        for spans in itertools.product(*(cut.spans for cut in own_cuts)):
            part = plain[tuple(slice(span.start, span.start + span.length) for span in spans)]
            if part.numel():
                box = tuple((span.whole_start, span.length) for span in spans)
                yield f"{plain_name} ({plain.dtype})", shape, box, part


def _checksum(part: torch.Tensor, starts: list[int]) -> torch.Tensor:
    """In operations that every accelerator has. A word's factor is the product of one for each axis."""
    if part.ndim == 0:
        return _checksum(part[None], [0])
    if part.nbytes > (piece_bytes := _PIECE_BYTES if part.is_cpu else _DEVICE_PIECE_BYTES):
        axis = next(axis for axis, length in enumerate(part.shape) if length > 1)
        step = max(1, piece_bytes * part.shape[axis] // part.nbytes)
        sums = [
            _checksum(piece, [*starts[:axis], starts[axis] + number * step, *starts[axis + 1 :]])
            for number, piece in enumerate(torch.split(part, step, axis))
        ]
        return torch.stack(sums).sum()
    # Words are short, since a change in a high bit leaves only the low bits of its factor in the sum.
    flat = part.contiguous().as_strided([part.numel()], [1]).view(torch.int16 if part.itemsize > 1 else torch.uint8)
    total = flat.view(*part.shape[:-1], -1).long()  # a copy
    starts = [*starts[:-1], starts[-1] * len(flat) // part.numel()]
    for axis in reversed(range(part.ndim)):
        total = total.mul_(_factors(axis, starts[axis], total.shape[-1]).to(part.device)).sum(-1)
    return total


def _factors(axis: int, start: int, count: int) -> torch.Tensor:
    """SplitMix64 of each place, made odd so that no single change is lost."""
    mixed = (np.arange(start + 1, start + count + 1, dtype=np.uint64) + np.uint64(axis << 48)) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB
    return torch.from_numpy(((mixed ^ mixed >> 31) | 1).view(np.int64))
