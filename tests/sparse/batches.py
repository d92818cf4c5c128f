"""Batches for the tests, and a guard against whatever would make a GPU and the host wait for each other."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ucm.attention.blocks import attention, gsa
from ucm.attention.blocks.batch import Batch
from ucm.sparse import fetch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_COPIES = {"cpu", "numpy", "tolist", "__array__", "tensor"}
_READS_A_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Where only a CPU goes. Its values are the host's own.
_CPU_BRANCHES = [(attention, "attend_in_turn"), (gsa, "_cpu_logits"), (fetch, "_copy_on_cpu")]


def batch_of(table, lengths, budgets=None, most_blocks=6, block_tokens=16):
    counts = (torch.tensor(each, dtype=torch.int32, device=table.device) for each in (lengths, budgets or lengths))
    return Batch(table, *counts, most_blocks, block_tokens, sink_blocks=1, recent_blocks=2)


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, function, kinds, arguments=(), named=None):
        index = arguments[1] if function.__name__ in ("__getitem__", "__setitem__") else ()
        has_list = any(isinstance(each, list) for each in (index if isinstance(index, tuple) else [index]))
        if has_list or function.__name__ in _COPIES:
            raise RuntimeError(f"{function.__name__} waits for the device")
        return function(*arguments, **named or {})


class _NoReadValues(TorchDispatchMode):
    def __torch_dispatch__(self, operator, kinds, arguments=(), named=None):
        with self:  # in inference mode, `item` and its like arrive whole
            if (result := operator.decompose(*arguments, **named or {})) is not NotImplemented:
                return result
        waits = bool(_READS_A_VALUE & set(operator.tags))
        if operator.name().startswith(("aten::index.", "aten::index_put")):
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        waits |= "linalg_eig" in operator.name() or "linalg_svd" in operator.name()  # they read an error code
        result = None if waits else operator(*arguments, **named or {})
        devices = {each.device for each in tree_leaves((arguments, result)) if torch.is_tensor(each) and each.dim()}
        if waits or len(devices) > 1:
            raise RuntimeError(f"{operator} waits for the device")
        return result


def _unwatched(function):
    def call(*arguments):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return function(*arguments)

    return call


@contextlib.contextmanager
def no_waits(device):
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            for module, name in _CPU_BRANCHES if device == "cpu" else []:
                stack.enter_context(mock.patch.object(module, name, _unwatched(getattr(module, name))))
            stack.enter_context(_NoCopies())
            stack.enter_context(_NoReadValues())
        yield
