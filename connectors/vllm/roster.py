"""Tells which request, and so which tenant, a row of the batch is. vLLM shows a proposer nothing but tokens.

The scheduler lists all requests of a step with a mark of their tokens. A row's own request is always among those
with its mark, so where marks collide, by chance or on purpose, the row is left out and never mistaken.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.output import SchedulerOutput

from ucm.connectors.vllm.messages import Member, Roster
from ucm.connectors.vllm.tracked import Tracked

_MARKED_TOKENS = 64


def list_requests(output: SchedulerOutput, requests: Mapping[str, Tracked]) -> Roster:
    members = []
    for request_id in output.num_scheduled_tokens:
        request, may_remember = requests[request_id].request, requests[request_id].wishes.save
        mark = _mark(request.num_tokens, request.all_token_ids[-_MARKED_TOKENS:])
        end = request.num_prompt_tokens + request.max_tokens
        members.append(Member(request_id, request.cache_salt, mark, request.num_prompt_tokens, end, may_remember))
    drafted = sum(map(len, output.scheduled_spec_decode_tokens.values()))
    only_decodes = output.total_num_scheduled_tokens == len(members) + drafted
    return Roster(members, list(output.finished_req_ids), drafted if only_decodes else None)


def match_rows(
    roster: Roster, sampled: list[list[int]], lengths: NDArray[Any], tokens: NDArray[Any]
) -> Iterator[tuple[int, Member]]:
    """Rows that made tokens in this step. Twins are matched in any order, if they have one salt and made the same."""
    members, rows = defaultdict(list), defaultdict(list)
    for member in roster.members:
        members[member.mark].append(member)
    for row, new in enumerate(sampled):
        before = int(lengths[row]) - len(new)
        rows[_mark(before, tokens[row, max(0, before - _MARKED_TOKENS) : before])].append(row)
    for mark, twins in rows.items():
        own = members[mark]
        is_clear = len(own) == len(twins) and len({(member.salt, member.may_remember) for member in own}) == 1
        if is_clear and sampled[twins[0]] and all(sampled[row] == sampled[twins[0]] for row in twins):
            yield from zip(twins, own, strict=True)


def _mark(length: int, last_tokens: Any) -> tuple[int, int]:
    return length, zlib.crc32(np.asarray(last_tokens, np.int32).tobytes())
