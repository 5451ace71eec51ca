import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from chronorec.events.batch import Batch
from chronorec.events.jagged import Events
from chronorec.models.augmentation import item_similarity
from chronorec.models.augmentation.augmenter import AugmentConfig, Augmenter, swap_items
from chronorec.models.losses.functional import NegativeSamples
from chronorec.trainer.config import build_config
from chronorec.trainer.step.objective import Objective, StepInputs
from support import create_dataset, create_histories, create_untrained_model, generate_sequences
from support.models.reference_layers import (
    assert_equal_outputs_and_gradients,
    compute_reference_attention,
    iterate_histories,
)


def compute_reference_states(model, tables, items):
    X = model.norm(tables["item"][items] + model.positions[: len(items)])
    for block in model.blocks:
        X = block.attention_norm(X + compute_reference_attention(block, X))
        X = block.feedforward_norm(X + block.feedforward(X))
    return X


@pytest.mark.parametrize("pooling", ["flat", "mean"])
def test_total_loss_matches_reference(pooling):
    model, _ = create_untrained_model("ticoserec", norm="post")
    config = build_config(
        "ticoserec", settings={"loss.kind": "binary", "augment": {"pooling": pooling, "temperature": 7}}
    )
    histories = create_histories(generate_sequences([3, 9, 1], items=20), every_token=True)
    views = create_histories(generate_sequences([2, 12, 1, 3, 5, 1], seed=1), every_token=True)
    targets, negatives = torch.arange(20, 33), torch.arange(33, 46)
    negatives[0], negatives[1] = targets[0], histories.items[0]  # both must be masked
    step_inputs = StepInputs(
        Batch(histories, targets), NegativeSamples(negatives[:, None], torch.zeros(13, 1), torch.zeros(13)), views
    )

    def compute_expected(tables):
        states = torch.cat(
            [compute_reference_states(model, tables, items) for items, _ in iterate_histories(histories)]
        )
        positive_probabilities, negative_probabilities = (
            (states * tables["item"][items]).sum(1).sigmoid() for items in (targets, negatives)
        )
        recommendation_loss = (-positive_probabilities.log().sum() - (1 - negative_probabilities[2:]).log().sum()) / 13
        encoded = [compute_reference_states(model, tables, items) for items, _ in iterate_histories(views)]
        z = [
            F.pad(x, (0, 0, 12 - len(x), 0)).flatten() if pooling == "flat" else F.normalize(x.mean(0), dim=0)
            for x in encoded
        ]
        similarities = [[(a @ b / 7).exp() for b in z] for a in z]
        contrastive_loss = (
            sum(-(row[a ^ 1] / sum(row[:a] + row[a + 1 :])).log() for a, row in enumerate(similarities)) / 6
        )
        return recommendation_loss + 0.1 * contrastive_loss

    assert_equal_outputs_and_gradients(
        model, lambda vectors: Objective(model, config)(step_inputs, vectors) / 13, compute_expected
    )


@given(st.lists(st.lists(st.integers(0, 11), min_size=1, max_size=9), min_size=1, max_size=12))
def test_neighbours_maximise_the_similarity(histories):
    events = Events(np.repeat(np.arange(len(histories)), list(map(len, histories))), *[np.concatenate(histories)] * 2)
    baskets, trained_items = list(map(set, histories)), np.unique(events.items)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item_similarity, "_PAIRS_PER_BLOCK", 20)
        neighbours = item_similarity.find_nearest_neighbours(
            [events[events.users < 3], events[events.users >= 3]], 12, trained_items, 0
        )

    def compute_similarity(i, j):
        shared = sum(1 / math.log(1 + len(basket)) for basket in baskets if {i, j} <= basket)
        return (i != j) * shared / math.sqrt(sum(i in b for b in baskets) * sum(j in b for b in baskets))

    assert set(neighbours) <= set(trained_items)
    for item in trained_items:
        assert compute_similarity(item, neighbours[item]) == pytest.approx(
            max(compute_similarity(item, other) for other in trained_items)
        )


@pytest.fixture(scope="module")
def augmenter(tmp_path_factory):
    """User n has the nth lowest gap variance. User 0's duplicate and held-out timestamps must be ignored."""
    rows = [(user, 10 * user + n, user + 100 * n + user * (n % 2) * 9) for user in range(10) for n in range(8)]
    rows = [(0, 0, 0), *rows, *((user, 1, 10**6 * (10 - user) + n) for user in range(10) for n in range(2))]
    dataset = create_dataset(rows, tmp_path_factory.mktemp("augmenter"), split="leave-one-out")
    fitted_augmenter = Augmenter(AugmentConfig(views="time", uniform_share=0.3), dataset, max_length=16)
    fitted_augmenter.fit_statistics(0)
    return fitted_augmenter


def create_user_views(augmenter, length, user):
    histories = replace(create_histories(generate_sequences([length] * 150)), users=torch.full((150,), user))
    views = augmenter.create_views(histories, np.random.default_rng(0))
    assert len(views) == 300 and len(views.asked) == len(views.items)
    return histories, views


def test_users_with_lowest_gap_variance_are_not_augmented(augmenter):
    assert np.flatnonzero(augmenter.is_uniform).tolist() == [0, 1, 2]
    histories, views = create_user_views(augmenter, 10, user=1)
    assert torch.equal(views.items, histories.items.view(150, 10).repeat_interleave(2, 0).flatten())


@pytest.mark.parametrize(("length", "expected"), [(1, {1}), (10, {15, 10, 3}), (15, {16, 15, 5, 6})])
def test_short_histories_sample_three_operators_and_long_histories_five(augmenter, length, expected):
    assert set(create_user_views(augmenter, length, user=5)[1].lengths.tolist()) == expected


def test_swap_items_replaces_expected_fraction_and_preserves_times():
    torch.manual_seed(0)
    histories = create_histories(generate_sequences([4000]))
    swapped = swap_items(histories, 0.25, torch.arange(100, 200))
    assert (swapped.items != histories.items).float().mean() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(swapped.times, histories.times)
