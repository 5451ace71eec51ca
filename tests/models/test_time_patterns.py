"""Each time-aware model learns the temporal pattern that it is designed for, and fails to without time inputs."""

import numpy as np
import pandas as pd
import pytest

import chronorec
from support import LOCAL_SETTINGS

pytestmark = pytest.mark.slow
DAY, START, ITEM_COUNT = 86_400, 1_704_067_200, 20


def create_frame(items, times):
    users = np.repeat(np.arange(len(items)), items.shape[1])
    return pd.DataFrame(
        {"user_id": users, "item_id": items.ravel(), "timestamp": START + np.broadcast_to(times, items.shape).ravel()}
    )


def generate_isolated_event_log(rng, user_count):
    """Generate two bursts with one isolated event between them, at a random index. It determines the last item."""
    items, isolated_index = rng.integers(ITEM_COUNT, size=(user_count, 8)), rng.integers(2, 5, (user_count, 1))
    items[:, -1] = ITEM_COUNT + np.take_along_axis(items, isolated_index, 1)[:, 0]
    positions = np.arange(8)
    return create_frame(
        items, 10 * DAY * ((positions >= isolated_index) * 1 + (positions > isolated_index)) + 60 * positions
    )


def generate_hour_of_day_log(rng, user_count):
    """Generate events whose item is determined only by the quarter of the day."""
    quarters = rng.integers(4, size=(user_count, 8))
    days = 100 - rng.integers(1, 9, (user_count, 8)).cumsum(1)[:, ::-1]
    days[:, -1] = 100
    return create_frame(quarters, DAY * days + 3600 * (6 * quarters + rng.integers(1, 5, (user_count, 8))))


def generate_misclick_log(rng, user_count):
    """Generate three bursts of random items, then a last item determined by the final item of the second burst."""
    items, positions = rng.integers(ITEM_COUNT, size=(user_count, 10)), np.arange(10)
    items[:, -1] = ITEM_COUNT + items[:, 5]
    return create_frame(items, DAY * (positions // 3) + positions)


def measure_hit_rate(directory, generate_log, model, settings):
    """Return HR@1 of the last item for users absent from training, ranked among all users' last items."""
    rng = np.random.default_rng(0)
    base_settings = LOCAL_SETTINGS | {
        "model.dim": 32,
        "model.max_length": 10,
        "train.max_steps": 300,
        "train.batch_size": 128,
    }
    result = chronorec.run(
        generate_log(rng, 3000), directory, model=model, settings=base_settings | settings, split="none", seen="keep"
    )
    recommender, test_log = chronorec.load(result.exported.bundle), generate_log(rng, 300)
    test_log["user_id"] += 10**6
    targets = test_log.groupby("user_id").tail(1)
    hit_count = 0
    for request_time, expected in targets.groupby("timestamp"):
        histories = test_log.drop(targets.index).merge(expected["user_id"])
        recommendations = recommender.recommend(histories, top=2 * ITEM_COUNT, at=request_time).astype(
            {"user_id": int, "item_id": int}
        )
        hit_count += len(
            recommendations[recommendations["item_id"].isin(targets["item_id"])]
            .groupby("user_id")
            .head(1)
            .merge(expected)
        )
    return hit_count / len(targets)


NO_DROPOUT = {"model.dropout": 0}


@pytest.mark.parametrize(
    ("model", "generate_log", "settings", "ablation_settings"),
    [
        ("pimi", generate_isolated_event_log, NO_DROPOUT | {"model.interests": 1}, {"model.periodicity": False}),
        ("tisasrec", generate_isolated_event_log, NO_DROPOUT, {"model.max_interval": 0}),
        ("tiseqrec", generate_isolated_event_log, NO_DROPOUT, {"model.max_interval": 0}),
        ("hstu", generate_isolated_event_log, NO_DROPOUT, {"model.max_interval": 0}),
        ("timelyrec", generate_hour_of_day_log, {}, {"model.calendar": [], "model.time_encoding": 0}),
        (
            "ticoserec",
            generate_misclick_log,
            NO_DROPOUT | {"train.max_steps": 600, "augment.weight": 10, "augment.uniform_share": 0},
            {"augment.views": "random"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_model_learns_temporal_pattern_only_with_time_inputs(
    tmp_path, model, generate_log, settings, ablation_settings
):
    hit_rate_with_time = measure_hit_rate(tmp_path / "with", generate_log, model, settings)
    hit_rate_without_time = measure_hit_rate(tmp_path / "without", generate_log, model, settings | ablation_settings)
    print(f"{model}: {hit_rate_with_time:.2f} with time, {hit_rate_without_time:.2f} without")
    assert hit_rate_with_time > 0.8 and hit_rate_without_time < hit_rate_with_time - 0.2
