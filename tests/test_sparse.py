"""The default selector."""

import pytest
import torch
from support import BACKENDS, DEVICE, cache_of, close, on, padded, pair, prompt, rows_equal_solo_runs

import minference_like as ml
from minference_like.benchmarks import quality
from minference_like.functional import run_pattern
from minference_like.kernels.engine import Engine
from minference_like.kernels.scores import block_mass
from minference_like.loading import load_stock
from minference_like.patterns.a_shape import AShape
from minference_like.patterns.apply import Tally
from minference_like.patterns.sparse import Sparse


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("offset, queries, blocks", [(0, 200, 4), (100, 150, 4), (4500, 70, 72), (1000, 5, 3)])
def test_block_mass_is_its_definition(backend, offset, queries, blocks):
    q, means = torch.randn(2, 4, queries, 40, device=DEVICE), torch.randn(2, 2, blocks, 80, device=DEVICE)
    own = (torch.arange(queries, device=DEVICE) + offset) // 64
    scores = torch.cat([q, q.abs()], -1).double() @ means.double().repeat_interleave(2, 1).mT * 0.3
    shares = scores.masked_fill(torch.arange(blocks, device=DEVICE) > own[:, None], -torch.inf).softmax(-1)
    expected = torch.stack([shares[:, :, own == block].square().mean(2) for block in own.unique()], 2)
    close(block_mass(Engine(backend), q, means, 0.3, offset).double(), expected, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("per_head", [False, True])
def test_a_block_that_one_query_needs_is_read(backend, per_head):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, tokens, 32, device=DEVICE) for heads, tokens in ((2, 64), (1, 2048), (1, 2048)))
    k[:, :, 640:704, 0] += 5
    q[0, 1, 20, 0] = 30
    tally = Tally()
    out = run_pattern(q, k, v, Sparse("fast", n_last=0, per_head=per_head), Engine(backend), tally)
    close(out[0, 1, 20], ml.attention(q, k, v, backend="torch")[0, 1, 20], 1e-3)
    assert tally.density < 0.3


def test_density_counts_blocks():
    def density(pattern):
        run_pattern(*torch.randn(3, 1, 2, 640, 8), pattern, Engine(), tally := Tally(), chunk=128)
        return tally.density

    assert density(AShape(64, 65)) == density(Sparse(density=0, n_last=0)) == (1 + 2 + 8 * 3) / 55
    assert density(Sparse(density=0, n_last=64)) == (1 + 2 + 7 * 3 + 10) / 55
    assert density(Sparse(density=1)) == density(Sparse(threshold=0)) == 1


def test_in_a_model_on_any_chunks_rows_and_turns():
    stock, ours = pair(attn="sparse", attn_kwargs={"threshold": 0}, dense_below=0, chunk_size=50)
    close(ours(prompt(400)).logits, stock(prompt(400)).logits)
    options = dict(attn="sparse", attn_kwargs={"preset": "fast", "n_last": 0}, dense_below=0)
    whole = ml.patch(ours, **options)(prompt(900)).logits.clone()
    assert ml.report(ours).density < 0.8
    rows_equal_solo_runs(ml.patch(ours, **options, chunk_size=2100), padded(700, 333, 10))  # No block is cut in two.
    first = ml.patch(ours, **options, chunk_size=200)(prompt(900)[:, :512])
    close(first.logits, whole[:, :512])
    close(ours(prompt(900)[:, 512:], **on(cache_of(first))).logits, whole[:, 512:])


def test_short_contexts_run_dense():
    stock, ours = pair(attn="sparse", attn_kwargs={"preset": "fast"}, dense_below=600)
    close(ours(prompt(599)).logits, stock(prompt(599)).logits)
    assert ml.report(ours).density == 1
    ours(prompt(600))
    assert ml.report(ours).density < 1


def test_a_real_model_stays_close_to_dense(smollm):
    """At 3K tokens, to be quick. eval/quality.py measures 8K."""
    model, tokenizer = load_stock(smollm, dtype=torch.float32)
    ids = quality.text_ids(tokenizer, "prose", 3072)
    point = quality.divergence(model, ids, quality.log_probabilities(model, ids), attn="sparse")
    assert point.kl <= 0.03 and point.density <= 0.5
