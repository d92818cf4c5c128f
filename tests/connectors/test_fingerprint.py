import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from ucm.base.errors import UnsupportedModelError
from ucm.connectors import fingerprint as module
from ucm.connectors.fingerprint import fingerprint, row_sums


def of(tensor):
    return fingerprint([("weight", tensor)])


def as_on_an_accelerator(tensor):
    return tuple(row_sums(tensor.reshape(-1).view(torch.uint8)).tolist())


def weights(dtype=torch.float32):
    return torch.randn(300, 130, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 4000)


@pytest.mark.parametrize("checksum", [of, as_on_an_accelerator])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_edits_that_keep_plain_sums_are_noticed(checksum, dtype):
    first = weights(dtype)
    variants = [first, -first, first.flip(0), first.flip(1), first.roll(1, 0)]
    for row, column in [(0, 0), (150, 63), (299, 129)]:
        variants.append(edited := first.clone())
        edited[row, column] = torch.nextafter(first[row, column], first.new_tensor(9))
    for column in range(4):
        variants.append(negated := first.clone())
        negated[:2, column] *= -1
        variants.append(swapped := first.clone())
        swapped[0, [column, column + 4]] = first[0, [column + 4, column]]
    assert len({checksum(variant) for variant in variants}) == len(variants)
    assert checksum(first.clone()) == checksum(first)


def test_addresses_and_strides_do_not_matter():
    class Sharded(torch.nn.Parameter):
        pass

    first = weights(torch.bfloat16)
    shifted = torch.cat([first[0, :1], first.view(-1)])[1:].view_as(first)
    spaced = torch.stack([first, first], 2)[..., 0]
    assert {of(each) for each in (shifted, spaced, first.T.contiguous().T, Sharded(first))} == {of(first)}
    assert as_on_an_accelerator(shifted[:0]) == ()
    assert as_on_an_accelerator(shifted.view(-1)[: 1 << 15]) == as_on_an_accelerator(first.view(-1)[: 1 << 15])


def test_names_shapes_and_types_matter():
    first = weights()
    others = [first, first.view(130, 300), first.view(1, -1), first.view(torch.int32), first[:0], first[0, 0]]
    others += [first > 0, first.to(torch.float8_e4m3fn)]
    assert len({fingerprint([("bias", first)]), *map(of, others)}) == len(others) + 1


@pytest.mark.parametrize("wrap", [torch.Tensor.to_sparse, lambda inner: TwoTensor(torch.zeros_like(inner), inner)])
def test_wrapped_contents_are_read(wrap):
    assert of(wrap(weights())) == of(wrap(weights())) != of(wrap(weights().flip(0)))


def test_weights_without_bytes_are_refused():
    with pytest.raises(UnsupportedModelError, match="offloaded"):
        of(torch.empty(3, device="meta"))
