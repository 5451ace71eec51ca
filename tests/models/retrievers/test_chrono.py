from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec.events.batch import Batch
from chronorec.events.jagged import SECOND
from chronorec.models.base import LogTraits
from chronorec.models.layers import compute_moving_averages
from chronorec.models.modules.popularity_features import PopularityFeatures
from chronorec.models.retrievers.chrono import GatedMovingAverages
from chronorec.trainer.config import build_config
from chronorec.trainer.run.directory import Run
from support import (
    LOCAL_SETTINGS,
    SMALL_SETTINGS,
    compute_scores,
    create_dataset,
    create_histories,
    create_log,
    create_untrained_model,
    generate_sequences,
)

START = 1_700_000_000


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_gated_moving_averages_match_recurrence(lengths):
    torch.manual_seed(sum(lengths))
    averages, histories = GatedMovingAverages(2, 4), create_histories(generate_sequences(lengths))
    x, bins = torch.randn(sum(lengths), 4), torch.randint(64, (sum(lengths),))
    for weights in averages.parameters():
        weights.data.normal_(std=0.3)
    expected = []
    for token, position in enumerate(histories.positions):
        if position == 0:
            sums, totals = torch.zeros(2, 4), torch.zeros(2, 1)
        decay = torch.sigmoid(-4 * averages.forgetting[bins[token], :, None])
        sums, totals = decay * sums + x[token], decay * totals + 1
        expected.append((averages.weights * sums / totals).sum(0))
    torch.testing.assert_close(averages(x, bins, histories), torch.stack(expected), atol=1e-5, rtol=1e-4)


@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=12), min_size=1, max_size=3))
def test_shuffle_stays_within_baskets_and_does_not_leak_targets(gaps):
    """Each item id equals its event's index, so it identifies the event."""
    torch.manual_seed(0)
    owners = np.repeat(np.arange(len(gaps)), list(map(len, gaps)))
    seconds = np.concatenate([START + np.cumsum(user_gaps) for user_gaps in gaps])
    inputs = np.flatnonzero(np.append(owners[1:] == owners[:-1], False))
    sequences = [[(event, seconds[event]) for event in inputs if owners[event] == user] for user in range(len(gaps))]
    histories = replace(create_histories(sequences, True), request_times=torch.tensor(seconds[inputs + 1] * SECOND))
    batch = create_untrained_model("chrono", shuffle=True)[0].augment(Batch(histories, torch.tensor(inputs + 1)))
    items, targets, asked = (values.numpy() for values in (batch.histories.items, batch.targets, batch.histories.asked))
    assert sorted(items) == inputs.tolist() and len(set(targets)) == len(targets)
    assert (seconds[items] == seconds[inputs]).all() and (seconds[targets] == seconds[inputs + 1]).all()
    for target, last_index in zip(targets, asked, strict=True):
        visible_items = [item for item in items[: last_index + 1] if owners[item] == owners[target]]
        earlier_events = [
            event for event in inputs if owners[event] == owners[target] and seconds[event] < seconds[target]
        ]
        assert visible_items and target not in visible_items and set(earlier_events) <= set(visible_items)


def test_trend_uses_only_training_events_and_excludes_target_event(tmp_path):
    rows = [(n % 20, "steady" if n % 2 else "early" if n < 700 else "late", START + n) for n in range(799)]
    rows += [(0, "once", START + 799)] + [(n % 20, "early", START + n) for n in range(800, 1000)]
    dataset = create_dataset(rows, tmp_path)
    features = PopularityFeatures(4, 0.03)
    features.fit(dataset)
    trend = dict(
        zip(
            dataset.read_item_ids().to_pylist(),
            (features.compute_features(torch.arange(4)) + features.means)[:, 1].tolist(),
            strict=True,
        )
    )
    assert trend["early"] < -2 < -0.1 < trend["steady"] < 0.1 < 1.5 < trend["late"] and trend["once"] > 2
    excluding_target = (
        features.compute_features(torch.tensor([3]), torch.tensor([(START + 799) * SECOND]))[0] + features.means
    )
    assert excluding_target.tolist() == pytest.approx([np.log(2), 0], abs=1e-4)


def test_request_delay_is_clamped_to_longest_wait():
    model, tables = create_untrained_model("chrono")
    model.longest_wait.fill_(30)
    sequences = generate_sequences([5])
    late, later = (compute_scores(model, tables, create_histories(sequences, request_delay=10**n)) for n in (7, 9))
    assert torch.equal(late, later)


def test_scores_ignore_request_time_when_disabled():
    model, tables = create_untrained_model("chrono", request_time=False, periods=8)
    sequences = generate_sequences([6, 2])
    assert torch.equal(
        *(compute_scores(model, tables, create_histories(sequences, request_delay=n)) for n in (60, 10**6))
    )


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ({}, {"model.dim": 128, "model.repeats": False, "model.periods": 0}),
        (
            {"has_repeats": True, "basket_size": 9},
            {"model.repeats": True, "model.max_length": 200},
        ),
        (
            {"looks_ahead": False, "basket_size": 9},
            {"model.shuffle": False, "model.periods": 64},
        ),
        ({"items": 4_000_000}, {"model.dim": 64, "model.own_inputs": False, "train.average": False}),
    ],
)
def test_defaults_derive_from_log_traits_and_user_settings_override_them(traits, expected):
    log = LogTraits(**{"items": 1000} | traits)
    assert build_config(log=log).flatten_settings().items() >= expected.items()
    assert build_config(settings={"model.dim": 16}, log=log).model.dim == 16


def test_append_preserves_derived_settings_of_unfinished_run(tmp_path):
    rows = [(user, (user + n) % 30, START + 100 * n + user) for user in range(20) for n in range(10)]
    dataset = create_dataset(rows, tmp_path / "data").directory
    with pytest.raises(chronorec.UserError, match="loss is"):
        chronorec.train(dataset, tmp_path / "run", settings=LOCAL_SETTINGS | {"train.learning_rate": 1e30})
    chronorec.prepare(create_log([(0, 0, START + 2000 + n) for n in range(400)]), dataset, append=True)
    with pytest.raises(chronorec.UserError, match="loss is"):
        chronorec.train(dataset, tmp_path / "run", settings=LOCAL_SETTINGS | {"train.learning_rate": 1e30})
    assert not Run.open(tmp_path / "run").config.model.repeats


def test_trend_feature_recommends_item_that_rises_at_end_of_training(tmp_path):
    rng, event_count = np.random.default_rng(0), 6000
    items = np.where(
        (np.arange(event_count) > 0.77 * event_count) & (rng.random(event_count) < 0.1),
        40,
        rng.integers(40, size=event_count),
    )
    dataset = create_dataset(
        list(zip(rng.integers(1500, size=event_count), items, START + np.arange(event_count), strict=True)),
        tmp_path / "data",
    )

    def measure_hit_rate(trend):
        settings = SMALL_SETTINGS | {
            "model.trend": trend,
            "train.max_steps": 60,
            "train.validate": False,
            "evaluation.cutoffs": [1],
        }
        run = chronorec.train(dataset.directory, tmp_path / str(trend), settings=settings).run
        return chronorec.evaluate(run).metrics["hr@1"]

    assert measure_hit_rate(True) > 0.07 > 0.04 > measure_hit_rate(False)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.sampled_from([0.01, 1, 200]))
def test_moving_average_kernel_matches_padded_implementation(lengths, scale):
    torch.manual_seed(sum(lengths))
    histories = create_histories(generate_sequences(lengths))
    inputs = torch.randn(sum(lengths), 12, requires_grad=True), (scale * torch.rand(sum(lengths), 3)).requires_grad_()
    actual, expected = (
        compute_moving_averages(*inputs, histories),
        compute_moving_averages(*(x.double() for x in inputs), histories),
    )
    assert "MovingAverages" in actual.grad_fn.name()
    torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=1e-4)
    grad_output = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
