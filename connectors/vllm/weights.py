"""The weights that one worker holds. It names them when the scheduler asks, and says when they have changed."""

import inspect
import logging
import random
import secrets
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_tp_group

from ucm.base.errors import UnsupportedModelError
from ucm.base.keys import digest_of
from ucm.connectors import whole
from ucm.connectors.fingerprint import fingerprint
from ucm.connectors.vllm import heads, layers
from ucm.connectors.vllm.messages import BASE_MODEL, Answer, Origin, Plan, Question, Report

_log = logging.getLogger(__name__)

_SAMPLED_PARAMETERS = 64  # each costs a step some calls of torch
_SAMPLED_ELEMENTS = 256  # of each
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_RELEASED_CODE = ("vllm", "torch", "transformers")


class _Adapter(NamedTuple):
    loaded: "weakref.ref[Any]"
    digest: bytes


class _Name(NamedTuple):
    base: bytes  # of this worker's weights
    reading: bytes = b""  # with `share_tp`, its part of the name of the whole


class Weights:
    """All of them are read for the first request, and for the first after a reset. An update that comes with no
    reset, or before it, shows in a sample of them."""

    def __init__(self, config: VllmConfig, worker: Any, is_named_by_user: bool, shares_tp: bool = False) -> None:
        parallel = config.parallel_config
        self._config = config
        self._worker = weakref.proxy(worker)
        self._shares_tp = shares_tp
        self._base: bytes | None = None
        self._unsent_reading = b""
        self._sampled: list[tuple[torch.nn.Module, str]] = []
        self._sample = b""
        self._adapters: dict[int, _Adapter] = {}
        self._is_offloaded = config.offload_config.prefetch.offload_group_size > 0  # layers then share their buffers
        is_hidden = self._is_offloaded or any(map(_hides_weights, self._modules()))
        is_spread = parallel.data_parallel_size > 1 and config.model_config.is_moe  # other engines have experts too
        self._sees_all = not (is_hidden or is_spread)
        if is_hidden and is_named_by_user:
            self._begin(_Name(b"named by the user", whole.read([], layers.place, {}) if shares_tp else b""))
        elif shares_tp:
            with heads.refusing():
                self._begin_sharing(is_hidden, is_spread)
        elif is_hidden:
            _log.warning("UCM cannot read these weights: to share blocks with other engines, give the option `weights`")
        elif is_spread and not parallel.enable_elastic_ep:
            self._begin(self._read_with_other_engines())

    def draft_layers(self) -> set[str]:
        own = set(self._worker.get_model().modules())
        layers = self._config.compilation_config.static_forward_context
        return {name for name, layer in layers.items() if layer not in own}

    def holds(self, origin: Origin) -> bool:
        if origin.lora_id == BASE_MODEL:
            return self._base in origin.base
        adapter = self._adapters.get(origin.lora_id)
        return self._base in origin.base and adapter is not None and adapter.digest in origin.adapter

    def review(self, plan: Plan, report: Report) -> None:
        """Before a step's forward pass, when its adapters are in place."""
        # The saves of a sleeping engine are cancelled, and its weights may be unmapped.
        has_saves = any(job.number not in plan.cancelled_saves for job in plan.saves)
        is_due = plan.starts_requests or plan.questions or plan.loads or has_saves or plan.has_document_work
        if is_due and self._base is not None and self._take_sample() != self._sample:
            self._base = None
            report.changed.append(BASE_MODEL)
        if self._adapters:
            for lora_id, loaded in self._loaded_adapters().items():
                if lora_id in self._adapters:
                    self._name_adapter(lora_id, loaded, report)
        report.answers += [self._answer(question, report) for question in plan.questions]

    def _answer(self, question: Question, report: Report) -> Answer:
        if self._base is None or question.rereads:
            self._begin(self._read_alone())
        if (lora := question.lora) is None:
            return Answer(question.number, self._base, b"", self._take_reading())
        try:
            if question.loads_adapter:
                self._worker.add_lora(lora)
            digest = self._name_adapter(lora.lora_int_id, self._loaded_adapters()[lora.lora_int_id], report)
        except Exception as error:  # vLLM meets the same one when it runs the request, and deals with it there
            _log.warning("UCM cannot read the adapter %r: %r", lora.lora_name, error)
            return Answer(question.number, None, b"")
        return Answer(question.number, self._base, digest, self._take_reading())

    def _take_reading(self) -> bytes:
        """It is long, so only the first answer has it."""
        reading, self._unsent_reading = self._unsent_reading, b""
        return reading

    def _begin_sharing(self, is_hidden: bool, is_spread: bool) -> None:
        """Raises unless the ranks make up a whole. Only at their start do they all run the same code at once."""
        if is_hidden:
            raise UnsupportedModelError("it cannot read the weights, and the option `weights` does not name them")
        if self._config.parallel_config.enable_elastic_ep:
            raise UnsupportedModelError("elastic expert parallelism moves the experts among the engines")
        name = self._read_with_other_engines() if is_spread else self._read()
        whole.join(_gathered(name.reading, get_tp_group()))
        if is_spread:  # or else they are read again for the first request, since an update may come before it
            self._begin(name)

    def _begin(self, name: _Name) -> None:
        self._base, self._unsent_reading = name
        parameters = [] if self._is_offloaded else list(self._fixed_parameters())
        self._sampled = random.Random(0).sample(parameters, min(len(parameters), _SAMPLED_PARAMETERS))
        self._sample = self._take_sample()

    def _read_alone(self) -> _Name:
        """Weights that cannot be seen whole get a name that no other engine has, and that lasts until a reset."""
        try:
            if self._sees_all:
                return self._read()
        except UnsupportedModelError as error:
            _log.warning("this engine shares blocks with no other: %s", error)
        return _Name(secrets.token_bytes(32))

    def _read_with_other_engines(self) -> _Name:
        """Only at their start do they all run the same code at once."""
        bases, readings = zip(*_gathered(self._read(), get_dp_group()), strict=True)
        return _Name(digest_of(*bases), whole.merged(readings) if self._shares_tp else b"")

    def _read(self) -> _Name:
        rank = str(self._worker.rank).encode()
        if self._shares_tp:
            code = {f"code {digest_of(source).hex()}": b"" for source in self._own_code()}  # stages may differ in it
            reading = whole.read(self._models(), layers.place, code)
            return _Name(digest_of(rank, reading), reading)
        tensors = (pair for model in self._models() for pair in model.state_dict(keep_vars=True).items())
        digest = fingerprint(pair for pair in tensors if isinstance(pair[1], torch.Tensor))
        return _Name(digest_of(rank, digest, *self._own_code()))

    def _own_code(self) -> list[bytes]:
        """Such as a checkpoint brings with it."""
        sources = []
        for name in {type(module).__module__ for module in self._modules()}:
            if name.partition(".")[0] not in _RELEASED_CODE:
                try:
                    sources.append(inspect.getsource(sys.modules[name]).encode())
                except (KeyError, OSError, TypeError):  # it has no file
                    sources.append(name.encode())
        return sorted(sources)

    def _fixed_parameters(self) -> Iterator[tuple[torch.nn.Module, str]]:
        moves_experts = self._config.parallel_config.enable_eplb
        for model in self._models():
            for path, module in model.named_modules():
                if not (moves_experts and "experts" in path):
                    yield from ((module, name) for name, _ in module.named_parameters(recurse=False))

    def _take_sample(self) -> bytes:
        """It keeps no views, which would keep replaced weights in memory."""
        rows = defaultdict(list)
        with torch.no_grad():
            for module, name in self._sampled:
                if (row := _spaced_elements(getattr(module, name, None))) is not None:
                    rows[row.device, row.dtype].append(row)
            return b"".join(torch.cat(alike).cpu().numpy().tobytes() for alike in rows.values())

    def _name_adapter(self, lora_id: int, loaded: Any, report: Report) -> bytes:
        """vLLM makes a new object whenever it reads an adapter's files."""
        known = self._adapters.get(lora_id)
        if known and known.loaded() is loaded:
            return known.digest
        digest = fingerprint(_adapter_tensors(loaded))
        if known and known.digest != digest:
            report.changed.append(lora_id)
        self._adapters[lora_id] = _Adapter(weakref.ref(loaded), digest)
        return digest

    def _loaded_adapters(self) -> dict[int, Any]:
        return dict(self._worker.get_model().lora_manager.list_adapters())

    def _models(self) -> list[torch.nn.Module]:
        return [model for model in (self._worker.get_model(), self._worker.get_draft_model()) if model is not None]

    def _modules(self) -> Iterator[torch.nn.Module]:
        return (module for model in self._models() for module in model.modules())


def _gathered(own: object, group: Any) -> list[Any]:
    gathered: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(gathered, own, group=group.cpu_group)
    return gathered


def _hides_weights(module: torch.nn.Module) -> bool:
    """Kernels such as oneDNN's keep a packed copy to themselves, and leave an empty tensor in its place."""
    weight = getattr(module, "weight", None)
    return isinstance(weight, torch.Tensor) and weight.shape == (0,)


def _spaced_elements(tensor: Any) -> torch.Tensor | None:
    """As integers, since few operations take the types of quantized weights."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
        return None
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.itemsize not in _INTEGERS:
        return None
    is_dense = tensor.is_contiguous() or (tensor.ndim > 1 and tensor.mT.is_contiguous())
    if not is_dense or not (elements := tensor.numel()):
        return None
    stride = max(1, elements // _SAMPLED_ELEMENTS - 1)  # so that they are not all of one column
    return tensor.as_strided([min(_SAMPLED_ELEMENTS, elements)], [stride]).view(_INTEGERS[tensor.itemsize])


def _adapter_tensors(adapter: Any) -> Iterator[tuple[str, torch.Tensor]]:
    parts = {
        f"{name} {layer.scaling} {adapter.is_3d_lora_weight}": [layer.lora_a, layer.lora_b]
        for name, layer in adapter.loras.items()
    }
    parts |= {name: [module.weight, module.bias] for name, module in adapter.modules_to_save.items()}
    for name in sorted(parts):
        yield from _tensors_in(name, parts[name])


def _tensors_in(name: str, nested: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(nested, torch.Tensor):
        yield name, nested
    elif nested is not None:
        for place, inner in enumerate(nested):
            yield from _tensors_in(f"{name} {place}", inner)
