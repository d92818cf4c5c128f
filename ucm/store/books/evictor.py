"""A tier's policies: its own, and any that the settings give to a tenant or model."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ucm.base.arrays import NO_ROW, Rows, grown, leading
from ucm.base.family import Family
from ucm.base.metrics import PolicyStats
from ucm.base.settings import Settings
from ucm.eviction import POLICIES
from ucm.eviction.auto import Auto
from ucm.eviction.leaves import ABSENT, whole_tails
from ucm.eviction.policy import BytesFreedBy, Marks, Policy, Request, Tuning, marks_of
from ucm.store.books.index import TIER_NAMES, BlockIndex

_MAX_ENDED_BLOCKS = 1 << 18  # beyond it, hints have no effect until some have gone
_MAX_GATHERED_USES = 32


@dataclass(eq=False)
class _Group:
    """The blocks under one policy."""

    policy: Policy
    held_bytes: int = 0
    used_bytes: float = 0.0  # lately, each block counted once
    requested_blocks: int = 0
    hit_blocks: int = 0


class Evictor:
    """Groups share the tier as LRU would have them, in proportion to what each has used lately. So no policy gains
    room by holding on to its blocks. All under the store's lock."""

    def __init__(self, bit: int, index: BlockIndex, settings: Settings, capacity_bytes: int) -> None:
        self._bit = bit
        self._index = index
        self._groups: dict[str, _Group] = {}  # by the policy's name; the tier's own comes first
        self._group_by_family: list[_Group] = []
        self._ended = OrderedDict[int, None]()  # rows, in the order of their hints
        self._followed: set[int] = set()  # ended rows that others followed when their turn came
        self._epochs = np.zeros(1, np.uint8)  # of each row's last use; one lasts until a tier's worth has been used
        self._epoch, self._epoch_bytes = 1, 0
        self._used: list[Rows] = []  # in the order of their uses, of which the policies have not heard yet
        self.configure(settings, capacity_bytes)
        index.on_grow.append(self._grow)

    @property
    def memory_bytes(self) -> int:
        return self._epochs.nbytes + sum(group.policy.memory_bytes for group in self._groups.values())

    def configure(self, settings: Settings, capacity_bytes: int) -> None:
        """Blocks whose policy changes stay, in the order of their last use."""
        self._tell_uses()
        before = [(group, group.policy.oldest_first()) for group in self._groups.values()]
        self._tuning = Tuning(capacity_bytes, round(settings.ttft_target_s * settings.prefill_tokens_per_s))
        self._own = getattr(settings, f"{TIER_NAMES[self._bit]}_policy") or settings.policy
        self._by_tenant, self._by_model = _rules(settings.tenant_policy), _rules(settings.model_policy)
        names = [self._own, *self._by_tenant.values(), *self._by_model.values()]
        self._groups = {name: self._groups.get(name) or self._new_group(name) for name in dict.fromkeys(names)}
        self._group_by_family = []
        for old, rows in before:
            old.policy.tuning, old.used_bytes = self._tuning, old.held_bytes
            for group, moving in self._split(rows):
                if group is not old:
                    self._remove(old, moving)
                    self._add(group, moving)

    def request(self, family: Family, marks: Marks, rows: Rows) -> None:
        self._tell_uses()
        is_here = self._index.is_in(rows, self._bit) & self._index.are_of(rows, family)
        group = self._group_of(family)
        group.requested_blocks += len(rows)
        group.hit_blocks += leading(is_here)
        if isinstance(group.policy, Auto):
            all_bytes = sum(each.held_bytes for each in self._groups.values())
            group.policy.share = (group.held_bytes + 1) / (all_bytes + 1)
        group.policy.request(Request(marks, np.where(is_here, rows, NO_ROW), family.block_bytes, family.block_tokens))

    def add(self, rows: Rows) -> None:
        self._tell_uses()
        for group, own in self._split(rows):
            self._add(group, own)

    def touch(self, rows: Rows) -> None:
        """The rows need not be in the tier. Uses gather, since a policy hears of many as fast as of one."""
        self._used.append(rows)
        if len(self._used) == _MAX_GATHERED_USES or len(self._groups) > 1:  # groups count each use's bytes
            self._tell_uses()

    def remove(self, rows: Rows) -> None:
        self._tell_uses()
        self.revive(rows)
        for group, own in self._split(rows):
            self._remove(group, own)

    def end(self, rows: Rows) -> None:
        """These go before all others, unless they are used again or other blocks follow them."""
        self._ended |= dict.fromkeys(rows[::-1][: _MAX_ENDED_BLOCKS - len(self._ended)].tolist())

    def revive(self, rows: Rows) -> None:
        if self._ended or self._followed:
            for row in rows.tolist():
                self._ended.pop(row, None)
                self._followed.discard(row)

    def evict(self, wanted_bytes: int, bytes_freed_by: BytesFreedBy) -> Rows:
        self._tell_uses()
        victims = [self._take_ended(wanted_bytes, bytes_freed_by)]
        for group in sorted(self._groups.values(), key=lambda group: group.used_bytes / (group.held_bytes + 1)):
            if (wanted_bytes := wanted_bytes - sum(map(bytes_freed_by, victims[-1].tolist()))) <= 0:
                break
            victims.append(rows := group.policy.evict(wanted_bytes, bytes_freed_by))
            group.held_bytes -= int(self._index.block_bytes(rows).sum())
            self.revive(rows)
        return np.concatenate(victims)

    def stats(self, tier_name: str) -> dict[str, PolicyStats]:
        stats = {}
        for name, group in self._groups.items():
            own = PolicyStats(name, group.requested_blocks, group.hit_blocks, name, 0, {})
            if isinstance(auto := group.policy, Auto):
                own = replace(own, ranking=auto.leader, switches=auto.switches, shadow_hit_ratios=auto.hit_ratios())
            stats[tier_name if name == self._own else f"{tier_name}/{name}"] = own
        return stats

    def _tell_uses(self) -> None:
        """Before anything else that changes a policy, or asks it."""
        if self._used:
            rows, self._used = np.concatenate(self._used), []
            for group in self._groups.values():
                if len(own := rows[group.policy.leaves.ranks[rows] != ABSENT]):
                    group.policy.touch(own)
                    self._count_use(group, own)

    def _take_ended(self, wanted_bytes: int, bytes_freed_by: BytesFreedBy) -> Rows:
        """A block that others follow is left to the policy, until an ended one that followed it has gone."""
        victims: list[int] = []
        busy: list[int] = []
        while self._ended and wanted_bytes > 0:
            free: list[int] = []
            free_bytes = 0
            while self._ended and free_bytes < wanted_bytes:
                row, _ = self._ended.popitem(last=False)
                if tiers := self._index.tiers[row]:
                    size_bytes = bytes_freed_by(row) if tiers & self._bit else 0
                    (free if size_bytes else busy).append(row)
                    free_bytes += size_bytes
            self._followed.update(free)
            for group, rows in self._split(np.array(free, np.int32)):
                tails = whole_tails(rows.tolist(), group.policy.leaves.parents, group.policy.leaves.children)
                self._followed.difference_update(tails)
                for parent in self._followed.intersection(self._index.parents[tails].tolist()):
                    self._followed.remove(parent)
                    self._ended[parent] = None
                    self._ended.move_to_end(parent, last=False)
                self._remove(group, np.array(tails, np.int32))
                wanted_bytes -= sum(map(bytes_freed_by, tails))
                victims += tails
        self._ended |= dict.fromkeys(busy)
        return np.array(victims, np.int32)

    def _add(self, group: _Group, rows: Rows) -> None:
        group.policy.add(rows, self._index.parents[rows], marks_of(self._index.keys[rows]))
        group.held_bytes += int(self._index.block_bytes(rows).sum())
        self._count_use(group, rows, are_new=True)

    def _remove(self, group: _Group, rows: Rows) -> None:
        group.policy.remove(rows)
        group.held_bytes -= int(self._index.block_bytes(rows).sum())

    def _count_use(self, group: _Group, rows: Rows, are_new: bool = False) -> None:
        if len(self._groups) == 1:
            return
        size_bytes = int(self._index.block_bytes(rows[(self._epochs[rows] != self._epoch) | are_new]).sum())
        self._epochs[rows] = self._epoch
        group.used_bytes += size_bytes
        self._epoch_bytes += size_bytes
        if self._epoch_bytes > self._tuning.capacity_bytes:
            self._epoch, self._epoch_bytes = self._epoch % 255 + 1, 0
            for each in self._groups.values():
                each.used_bytes /= 2

    def _split(self, rows: Rows) -> Iterator[tuple[_Group, Rows]]:
        if len(self._groups) == 1:
            yield from [(self._groups[self._own], rows)] if len(rows) else []
            return
        self._group_by_family += map(self._group_of, self._index.families[len(self._group_by_family) :])
        family_ids = self._index.family_ids[rows]
        present = np.unique(family_ids).tolist()
        for group in self._groups.values():
            if own_ids := [each for each in present if self._group_by_family[each] is group]:
                yield group, rows[np.isin(family_ids, own_ids)]

    def _group_of(self, family: Family) -> _Group:
        return self._groups[self._by_tenant.get(family.tenant) or self._by_model.get(family.model) or self._own]

    def _new_group(self, name: str) -> _Group:
        policy = POLICIES[name](self._tuning)
        policy.grow(len(self._index.keys))
        return _Group(policy)

    def _grow(self, row_count: int) -> None:
        self._epochs = grown(self._epochs, row_count)
        for group in self._groups.values():
            group.policy.grow(row_count)


def _rules(settings: tuple[str, ...]) -> dict[str, str]:
    return {name: policy for name, _, policy in (rule.rpartition("=") for rule in settings)}
