"""One sequence's dealings with the store. Its buffers are [1, kv_heads, tokens, width], from its first token."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ucm.attention.plain import LayerTraits
from ucm.base.errors import StoreClosedError, UCMError
from ucm.base.misses import Cause, Wording, token_marks, tokens_by_cause
from ucm.base.owners import owner_of
from ucm.connectors.hf.buffers import Allocator, BufferCache
from ucm.connectors.hf.layout import KVLayout
from ucm.connectors.hf.model import Model
from ucm.connectors.hf.recipe import recipe_of
from ucm.connectors.hf.watch import Watch
from ucm.reuse import ChunkReuse
from ucm.store.cost import CostModel
from ucm.store.load import Load
from ucm.store.save import Save
from ucm.store.store import Store
from ucm.store.view import KV, KVView
from ucm.transfer.pages import row_pages

# Long enough for a healthy store, so that the next turn hits. After that the save goes on by itself.
_SAVE_WAIT_S = 2.0
_RECOMPUTED_AT_ONCE = 512  # tokens


@dataclass(frozen=True)
class Context:
    """What one request needs of its runner."""

    model: Model
    layout: KVLayout
    watch: Watch
    store: Store
    allocator: Allocator
    cost: CostModel
    salt: str | bytes | None
    reuse: tuple[ChunkReuse, list[LayerTraits]] | None = None

    @property
    def block_tokens(self) -> int:
        return self.layout.spec.block_tokens


class StoredSequence:
    def __init__(self, context: Context, prompt: list[int], shares_prefix: bool) -> None:
        self.prompt = prompt
        self.reused_tokens = 0
        self.states: list[torch.Tensor] = []  # of recurrent layers, behind what it has read
        self._context = context
        self._spec = context.layout.spec
        self._watch = context.watch
        if not shares_prefix:
            self._watch.give_up("length")
        self._keys = self._spec.keys(prompt, context.salt) if self._watch.holds() else []
        view = context.store.attach(self._spec)
        self._match = view.match(self._keys)
        self._stored_blocks = self._match.blocks
        self._wanted_blocks = context.cost.blocks_to_load(self._match)
        context.store.runtime.tiers.counters.add("declined_blocks", self._stored_blocks - self._wanted_blocks)
        if self._watch.holds():
            self._count_misses(view)
        self._loading: tuple[Load, int, list[torch.Tensor]] | None = None
        self._load: Load | None = None
        self._save: Save | None = None
        self._committed: Save | None = None
        self._has_new_blocks = False  # of the prompt

    @property
    def stored_tokens(self) -> int:
        """How many tokens need not be computed. The last one always is, for its logits."""
        return min(self._wanted_blocks * self._spec.block_tokens, len(self.prompt) - 1)

    def start_load(self, buffers: list[torch.Tensor], tokens: int) -> None:
        if blocks := -(-tokens // self._spec.block_tokens):
            self.reused_tokens = tokens
            self._load = self._attach(buffers).load(self._keys[:blocks], range(blocks))
            self._loading = self._load, blocks, buffers

    def forgo_load(self) -> None:
        if self._load:
            self._load.cancel()
        self._load, self._loading, self.reused_tokens = None, None, 0

    def await_layer(self, layer: int) -> None:
        """Returns when this layer's reused tokens are right, whatever became of the load.

        Each layer is verified before it is used. So what the running pass has done so far is sound, and
        recomputing the lost tokens here, inside it, lets it go on.
        """
        if self._loading is None:
            return
        load, blocks, buffers = self._loading
        if load.secure_layer(layer) < blocks:
            self._end_load(load, blocks)
            wanted, self.reused_tokens = self.reused_tokens, load.wait() * self._spec.block_tokens
            cache = BufferCache(self._context.layout, buffers, self.reused_tokens)
            self._context.model.forward([self.prompt[self.reused_tokens : wanted]], cache)
        elif layer == self._spec.layers - 1:
            self._end_load(load, blocks)

    def begin_prompt_save(self, buffers: list[torch.Tensor]) -> None:
        if len(self._keys) > self._stored_blocks and self._watch.holds():
            self._save = self._attach(buffers).begin_save(self._keys, range(len(self._keys)), after=self._load)

    def save_layer(self, layer: int) -> None:
        if not self._save:
            return
        self._save.save_layer(layer)
        if layer == self._spec.layers - 1:
            if self._watch.holds():
                self._committed, self._has_new_blocks = self._save.commit(), True
            else:
                self._save.cancel()
            self._save = None

    def save_all(self, buffers: list[torch.Tensor], tokens: list[int]) -> None:
        """Saves what is still missing of `tokens`: generated blocks, and any that were recomputed."""
        self.await_saves()
        if self._loading is not None or not self._watch.holds():
            return
        keys = self._spec.keys(tokens[: self._context.model.reusable_tokens], self._context.salt)
        # The answer is there, and worth more than the save.
        with contextlib.suppress(StoreClosedError, torch.OutOfMemoryError):
            kv = self._attach(buffers)
            stored_blocks = kv.match(keys, is_counted=False).blocks
            if stored_blocks < len(keys) and self._watch.has_paused:
                self._recompute(buffers, tokens[: len(keys) * self._spec.block_tokens])
            if stored_blocks < len(keys):
                self._watch.confirm()
            if self._watch.holds():
                self._committed = kv.save(keys, range(len(keys)))

    def settle(self) -> None:
        """The prompt's blocks did not wait for a reading of the weights, so they go again if it finds others."""
        self.await_saves()
        if self._has_new_blocks and not self._watch.confirm() and self._watch.found_unseen_write:
            with contextlib.suppress(UCMError):
                self._context.store.attach(self._spec).delete(self._keys[self._stored_blocks :])

    def await_saves(self) -> None:
        if self._committed:
            with contextlib.suppress(TimeoutError):
                self._committed.wait(_SAVE_WAIT_S)

    def stop(self) -> None:
        """Ends the transfers of a pass that did not finish."""
        for transfer in (self._load if self._loading else None, self._save):
            if transfer:
                transfer.cancel()
        self._save = None

    def _count_misses(self, view: KVView) -> None:
        context, size, hit = self._context, self._spec.block_tokens, self._stored_blocks
        view.runtime.announce(recipe_of(context.model, view))
        tokens = Counter[Cause]()
        if hit < len(self._keys):
            wording = Wording(token_marks(self.prompt, size, owner_of(context.salt)))
            tokens = tokens_by_cause(view.why_missed(self._keys, hit, wording), size)
        tokens[Cause.CHEAPER_TO_COMPUTE] = (hit - self._wanted_blocks) * size
        tokens[Cause.TOO_SHORT] = len(self.prompt) % size
        view.runtime.count_misses(tokens)

    def _recompute(self, buffers: list[torch.Tensor], tokens: list[int]) -> None:
        """Between steps, the caller may have written to the weights and undone it.

        Reading them at every step would double its cost. One pass over the generated tokens costs far less.
        """
        cache = BufferCache(self._context.layout, buffers, len(self.prompt))
        for start in range(len(self.prompt), len(tokens), _RECOMPUTED_AT_ONCE):
            self._context.model.forward([tokens[start : start + _RECOMPUTED_AT_ONCE]], cache)

    def _end_load(self, load: Load, blocks: int) -> None:
        self._loading = None
        if (seconds := load.speed_sample_s()) is not None:
            self._context.cost.observe_load(self._match.tiers[:blocks], seconds)
        if (intact := load.wait()) < blocks:
            view = self._context.store.attach(self._spec)
            view.runtime.count_misses(
                tokens_by_cause(view.why_lost(self._keys[:blocks], intact), self._spec.block_tokens)
            )

    def _attach(self, buffers: list[torch.Tensor], states: Sequence[torch.Tensor] = ()) -> KV:
        pages = [row_pages(each[0], self._spec.block_tokens) for each in buffers]
        return self._context.store.attach(self._spec, [*pages, *states])
