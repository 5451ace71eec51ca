import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.models.hashing import hash_counters, scale_to_unit_interval
from chronorec.models.layers import Dropout
from chronorec.models.losses.functional import NegativeSamples, compute_sampled_softmax, select_nearest_interest
from chronorec.trainer.config import LossConfig
from chronorec.trainer.step.negatives import NegativeSampler, StepCounters


def draw_negatives(sampler, targets, step=0, static_shapes=False):
    counters = StepCounters(*torch.tensor([step, 0, len(targets), len(targets)]))
    return sampler.draw_negatives(torch.tensor(targets), counters, static_shapes)


def compute_equal_logit_loss(item_counts, target, batch_targets):
    """Return the loss of one query for `target`, with equal logits and `batch_targets` as the negative pool."""
    sampler = NegativeSampler(LossConfig(uniform_share=0), np.array(item_counts), 0, DistributedContext())
    pool, target_samples = (
        draw_negatives(sampler, batch_targets),
        draw_negatives(sampler, [target] * len(batch_targets)),
    )
    negatives = NegativeSamples(pool.items, pool.corrections, target_samples.target_corrections[:1])
    vectors = torch.zeros(1 + len(pool.items), 4)
    return compute_sampled_softmax(torch.ones(1, 4), torch.tensor([target]), vectors[:1], negatives, vectors[1:]).item()


def test_logq_correction_has_correct_sign():
    assert compute_equal_logit_loss([9, 1], target=0, batch_targets=[1]) == pytest.approx(2.303, abs=1e-3)


def test_duplicate_positives_are_masked_and_duplicate_negatives_are_counted():
    assert compute_equal_logit_loss([9, 1], 0, [0, 0, 1]) == pytest.approx(2.303, abs=1e-3)
    assert compute_equal_logit_loss([9, 1], 0, [0, 0]) == 0
    assert compute_equal_logit_loss([9, 1], 0, [1, 1]) == pytest.approx(math.log(19))


@given(st.integers(1, 400), st.integers(1, 2000), st.sampled_from([0.1, 1, 30]))
def test_chunked_loss_and_gradients_match_cross_entropy(query_count, pool_size, scale):
    torch.manual_seed(query_count)
    leaves = [
        (scale * torch.randn(row_count, 6, dtype=torch.float64)).requires_grad_()
        for row_count in (query_count, query_count, pool_size)
    ]
    query, positive, negative = leaves
    targets = torch.randint(2 * pool_size + 1, (query_count,))
    negatives = NegativeSamples(2 * torch.arange(pool_size), torch.randn(pool_size), torch.randn(query_count))
    logits = (query @ negative.T + negatives.corrections).masked_fill(targets[:, None] == negatives.items, -math.inf)
    positive_logits = (query * positive).sum(1) + negatives.target_corrections
    expected = F.cross_entropy(
        torch.cat([positive_logits[:, None], logits], 1), torch.zeros_like(targets), reduction="sum"
    )
    actual = compute_sampled_softmax(query, targets, positive, negatives, negative)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * actual, leaves), torch.autograd.grad(3 * expected, leaves))


@pytest.mark.parametrize("settings", [{"uniform_share": 0.25}, {"sampling": "log-uniform"}, {"kind": "full-softmax"}])
def test_corrected_pool_gives_each_trained_item_expected_weight_one(settings):
    counts = np.array([50, 30, 0, 15, 5])
    sampler = NegativeSampler(LossConfig(negatives=40, **settings), counts, 0, DistributedContext())
    targets, weights = np.repeat(np.arange(5), counts), np.zeros(5)
    for step in range(400):
        pool = draw_negatives(sampler, targets, step)
        weights[pool.items] += pool.corrections.exp().numpy() / 400
    assert weights == pytest.approx([1, 1, 0, 1, 1], rel=0.06)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 10**6))
def test_pool_samples_targets_without_replacement_and_matches_static_shapes(target_count, pool_size, step):
    sampler = NegativeSampler(
        LossConfig(negatives=pool_size, uniform_share=0), np.ones(300, dtype=int), 0, DistributedContext()
    )
    distinct, static = (
        draw_negatives(sampler, range(target_count), step, static_shapes) for static_shapes in (False, True)
    )
    assert len(distinct.items) == min(target_count, pool_size) and len(static.items) == pool_size
    weights = [torch.zeros(300).index_add(0, pool.items, pool.corrections.exp()) for pool in (distinct, static)]
    torch.testing.assert_close(*weights)


def test_hashes_are_uniform_and_independent_across_counters_and_steps():
    keys = hash_counters(torch.tensor(12345), torch.arange(300))
    values = scale_to_unit_interval(hash_counters(keys[:, None], torch.arange(300)))
    assert torch.histc(values, 10, 0, 1).tolist() == pytest.approx([9000] * 10, rel=0.04)
    assert (hash_counters(keys[:, None], torch.arange(300)) % 8).flatten().bincount().tolist() == pytest.approx(
        [11_250] * 8, rel=0.04
    )
    for axis in (0, 1):
        assert (12 * (values - 0.5) * (values.roll(1, axis) - 0.5)).mean().abs() < 0.014  # four standard errors


def test_select_nearest_interest_returns_highest_scoring_query():
    queries = torch.tensor([[[1.0, 0], [0, 1]], [[1, 0], [0, 1]]])
    assert select_nearest_interest(queries, torch.tensor([[0.0, 2], [3, 1]])).tolist() == [[0, 1], [1, 0]]


def test_dropout_preserves_mean_and_depends_on_torch_seed():
    dropout, ones = Dropout(0.3), torch.ones(1001, 101)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first) and not torch.equal(first, second)
    assert (first.mean(), (first == 0).float().mean()) == pytest.approx((1, 0.3), abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


def test_dropout_masks_are_uncorrelated_and_apply_to_gradient():
    torch.manual_seed(0)
    x = torch.ones(2, 2000, 64, requires_grad=True)
    first, second = (Dropout(0.5)(half) for half in x)
    shifted = [first.roll(shift, axis) for axis in (0, 1) for shift in (1, 2, 16)]
    for other in (second, *shifted):
        assert ((first - 1) * (other - 1)).mean().abs() < 0.012  # four standard errors
    first.sum().backward()
    assert torch.equal(x.grad[0], first)
