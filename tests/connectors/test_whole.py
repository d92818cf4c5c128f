"""Weights have one name however they are split, and other weights have another."""

import itertools

import pytest
import torch

from ucm.base.errors import UnsupportedModelError
from ucm.connectors import cuts, whole
from ucm.connectors.cuts import Cut, Share


class Layer(torch.nn.Module):
    """With the attributes of an engine's parallel layer."""

    def __init__(self, tensors, placer=None, **sizes):
        super().__init__()
        vars(self).update(sizes, placer=placer)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


def name_of(ranks):
    def place(layer):
        return layer.placer(layer) if layer.placer else []

    return whole.join(whole.read([layer], place, {}) for layer in ranks)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def by_columns(size, stored=lambda tensor: tensor, **tensors):
    """Two fused matrices, whose rows are spread."""
    rows, width = tensors["weight"].shape
    for rank in range(size):
        own = {
            name: stored(torch.cat([half.chunk(size)[rank] for half in tensor.chunk(2)]))
            for name, tensor in tensors.items()
        }
        sizes = {"output_partition_sizes": [rows // 2 // size] * 2, "input_size": width}
        yield Layer(own, lambda layer, rank=rank: cuts.of_columns(layer, rank, size), **sizes)


def by_rows(size, weight):
    for rank, own in enumerate(weight.chunk(size, 1)):
        sizes = {"input_size_per_partition": own.shape[1], "output_size": len(own)}
        yield Layer({"weight": own}, lambda layer, rank=rank: cuts.of_rows(layer, rank, size), **sizes)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32])
def test_no_split_and_no_size_of_pieces_changes_the_name(dtype, monkeypatch):
    weight = random(24, 36, dtype=dtype)
    names = {name_of([Layer({"weight": weight})])}
    for size, piece_bytes in itertools.product((1, 2, 4), (20, 500, 10**6)):
        monkeypatch.setattr(whole, "_PIECE_BYTES", piece_bytes)
        names |= {name_of(by_columns(size, weight=weight)), name_of(by_rows(size, weight))}
    assert len(names) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_edits_that_keep_plain_sums_are_noticed(dtype):
    first = random(16, 16, dtype=dtype)
    variants = [first, -first, first.T, first.flip(0), first.flip(1), first.roll(8, 0), first.roll(8, 1)]
    for row, column in itertools.product(range(0, 16, 3), repeat=2):
        variants.append(edited := first.clone())
        edited[row, column] = torch.nextafter(first[row, column], first.new_tensor(9))
        variants.append(negated := first.clone())
        negated[row : row + 2, column : column + 2] *= -1
    variants += [first.view(8, 32), first.view(torch.int16)]
    assert len({name_of(by_rows(2, variant)) for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("scales", "stored"),
    [((1024, 1), lambda tensor: tensor.T if tensor.itemsize == 1 else tensor), ((8, 4), lambda tensor: tensor)],
    ids=["transposed, with a scale for each row", "with a scale for each block"],
)
def test_fp8_weights_are_placed_with_their_scales(scales, stored):
    """At two ranks the matrix is square."""
    tensors = {"weight": random(1024, 512, dtype=torch.float8_e4m3fn), "scale": random(*scales), "bias": random(1024)}
    (name,) = {name_of(by_columns(size, stored, **tensors)) for size in (1, 2, 4)}
    assert name != name_of(by_columns(2, stored, **tensors | {"scale": tensors["scale"].flip(0)}))


def test_experts_have_one_name_whether_they_are_split_or_dealt_out():
    def rank(w13, w2, experts, inner):
        placer = lambda layer: cuts.of_experts(layer, Cut.of(experts), inner, is_gated=True)  # noqa: E731
        return Layer({"w13_weight": w13, "w2_weight": w2}, placer, hidden_size=5)

    w13, w2 = random(4, 2, 6, 5), random(4, 5, 6)
    split = [rank(w13.chunk(2, 2)[n].flatten(1, 2), w2.chunk(2, 2)[n], Share(4), Share(3, n, 2)) for n in range(2)]
    dealt, swapped = (
        [rank(w13.chunk(2)[n].flatten(1, 2), w2.chunk(2)[n], Share(2, n ^ swap, 2), Share(6)) for n in range(2)]
        for swap in range(2)
    )
    assert name_of(split) == name_of(dealt) != name_of(swapped)


def test_what_makes_up_no_whole_is_refused():
    weight = random(8, 8)
    with pytest.raises(UnsupportedModelError, match="differ in sinks"):
        name_of(Layer({"sinks": half}) for half in weight.chunk(2))
    with pytest.raises(UnsupportedModelError, match="do not make up the whole"):
        name_of(list(by_rows(4, weight))[1:])
    with pytest.raises(UnsupportedModelError, match=r"qweight is packed.* shape \[8, 1\]"):
        name_of(by_columns(1, lambda tensor: tensor[:8], qweight=random(16, 1), weight=random(16, 8)))
    with pytest.raises(UnsupportedModelError, match="differ in config"):
        whole.join(whole.read([], list, {"config": fact}) for fact in (b"a", b"b"))
