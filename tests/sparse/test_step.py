"""A decoding step as an engine's attention backend would make it: a batch, a block table and strided pages."""

import pytest
import torch

from tests.sparse.batches import DEVICE, batch_of, no_waits
from ucm.attention.blocks import attention
from ucm.attention.blocks.choice import choose, weigh
from ucm.attention.blocks.summaries import summarize_pages
from ucm.sparse.settings import SCORERS

HEADS, GROUP, DIM, PAGES = 2, 3, 32, 48
LENGTHS, BUDGETS = [16 * 13 + 5, 16 * 9, 16 * 11 + 1, 40, 1, 0], [6, 4, 9, 6, 6, 6]
LAYOUTS = {"heads first": (0, 1, 2, 3), "tokens first": (0, 2, 1, 3), "heads outside": (1, 0, 2, 3)}
METHODS_AND_LAYOUTS = list(zip(SCORERS, LAYOUTS, strict=True))


def scattered(layout="heads first"):
    """Queries, pages that hold NaN wherever no token is, the block table, and each request's rows."""
    torch.manual_seed(0)
    order, free = LAYOUTS[layout], (torch.randperm(PAGES - 1) + 1).tolist()
    pages = torch.full((PAGES, HEADS, 16, 2 * DIM), torch.nan).permute(order).contiguous().permute(order)
    table, all_rows = torch.full((len(LENGTHS), 15), -1, dtype=torch.int32), []
    for request, length in enumerate(LENGTHS):
        all_rows.append(rows := torch.randn(HEADS, length, 2 * DIM))
        for block, own in enumerate(rows.split(16, 1) if length else []):
            table[request, block] = page = free.pop()
            pages[page, :, : own.shape[1]] = own
    return 3 * torch.randn(len(LENGTHS), HEADS * GROUP, DIM), pages, table, all_rows


def step(scorer, queries, pages, summaries, batch):
    current = batch.pages_of(batch.earlier_blocks[:, None, None]).flatten().long()
    summaries[current] = summarize_pages(scorer, pages[current], DIM)
    grouped = attention.group_queries(queries, HEADS, DIM**-0.5)
    chosen = choose(weigh(scorer, grouped, summaries, batch), batch)
    return attention.attend(grouped, pages, batch.pages_of(chosen), batch.read_tokens), chosen


@pytest.mark.parametrize("way", [attention.attend_in_turn, attention.attend_at_once])
@pytest.mark.parametrize(("method", "layout"), METHODS_AND_LAYOUTS)
def test_each_request_of_a_batch_attends_to_its_own_best_blocks(method, layout, way, monkeypatch):
    monkeypatch.setattr(attention, "attend", way)
    scorer, (queries, pages, table, all_rows) = SCORERS[method], scattered(layout)
    summaries = summarize_pages(scorer, pages, DIM)
    outputs, chosen = step(scorer, queries, pages, summaries, batch_of(table, LENGTHS, BUDGETS))
    assert not outputs[-1].any()
    for request, rows in enumerate(all_rows[:-1]):
        earlier, own = (rows.shape[1] - 1) // 16, queries[request].view(HEADS, GROUP, DIM) * DIM**-0.5
        alone = batch_of(torch.arange(earlier + 1)[None], [rows.shape[1]])
        logits = scorer.logits(own[None], summaries[table[request, : earlier + 1]], alone)[0, :, :, :earlier]
        for head, weights in enumerate(logits.softmax(-1).sum(1).tolist()):
            ranked = sorted(range(earlier), key=lambda n: (n == 0 or n >= earlier - 2, weights[n]), reverse=True)
            blocks = [*sorted(ranked[: min(BUDGETS[request], 6)]), earlier]
            assert chosen[request, head].tolist() == blocks + [earlier] * (7 - len(blocks))
            keys, values = torch.cat([rows[head, 16 * n : 16 * n + 16] for n in blocks]).chunk(2, -1)
            torch.testing.assert_close(outputs[request, head], (own[head] @ keys.T).softmax(-1) @ values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", [attention.attend_in_turn, attention.attend_at_once])
@pytest.mark.parametrize(
    ("key_dim", "value_dim", "group", "block_tokens", "tail"),
    [(64, 64, 3, 16, 1), (128, 128, 1, 12, 12), (20, 20, 2, 4, 3), (24, 8, 2, 4, 3)],
)
def test_attention_over_pages_equals_attention_over_their_rows(
    dtype, way, key_dim, value_dim, group, block_tokens, tail
):
    torch.manual_seed(0)
    pages, queries = torch.randn(6, 2, block_tokens, key_dim + value_dim).to(dtype), torch.randn(2, group, key_dim) / 2
    pages[5, :, tail:] = torch.nan
    page_ids, tokens = torch.tensor([[1, 4, 0, 5], [0, 4, 2, 5]]), 3 * block_tokens + tail
    rows = torch.stack([pages[own, head].flatten(0, 1)[:tokens] for head, own in enumerate(page_ids)]).double()
    expected = (queries.double() @ rows[..., :key_dim].mT).softmax(-1) @ rows[..., key_dim:]
    output = way(queries[None], pages, page_ids[None], torch.tensor([tokens]))
    assert (output[0] - expected).abs().max() < (1e-5 if dtype == torch.float32 else 5e-2)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("method", "layout"), METHODS_AND_LAYOUTS)
def test_a_step_never_waits_for_the_device(device, method, layout):
    """The meta device has no values to read, and takes an accelerator's branches."""
    queries, pages, table = (each.to(device) for each in scattered(layout)[:3])
    summaries, batch = summarize_pages(SCORERS[method], pages, DIM), batch_of(table, LENGTHS, BUDGETS)
    with no_waits(device):
        outputs, _ = step(SCORERS[method], queries, pages, summaries, batch)
    assert outputs.shape == (len(LENGTHS), HEADS, GROUP, DIM) and outputs.device == pages.device


@pytest.mark.parametrize(
    ("device", "wait"),
    [
        ("cpu", lambda values: int(values.sum())),
        ("cpu", lambda values: values.numpy()),
        ("cpu", lambda values: values.tolist()),
        ("cpu", lambda values: values.nonzero()),
        ("cpu", lambda values: values[values > 0]),
        ("cpu", torch.linalg.eigh),
        ("meta", lambda values: values[:, [0, 1]]),  # the list is copied from the host
        ("meta", lambda values: torch.arange(2).to(values.device)),
    ],
)
def test_the_guard_sees_waits(device, wait):
    with torch.inference_mode(), pytest.raises(RuntimeError, match="waits for the device"), no_waits(device):
        wait(torch.eye(2, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("method", SCORERS)
def test_a_cuda_graph_of_a_step_follows_the_lengths(method):
    scorer, (queries, pages, table) = SCORERS[method], (each.to(DEVICE) for each in scattered()[:3])
    given, shorter = (scorer, queries, pages, summarize_pages(scorer, pages, DIM)), [n * 2 // 3 for n in LENGTHS]
    expected, _ = step(*given, batch_of(table, shorter, BUDGETS))
    batch, graph = batch_of(table, LENGTHS, BUDGETS), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs, _ = step(*given, batch)
    batch.lengths.copy_(torch.tensor(shorter))
    graph.replay()
    torch.testing.assert_close(outputs, expected)
