import math
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
import torch
import torch.nn.functional as F

import chronorec
from chronorec.models.base import Catalogue
from chronorec.models.rankers.timelyrec import TimelyRec, TimelyRecConfig
from support import LOCAL_SETTINGS, create_histories, create_log, create_untrained_model, generate_sequences
from support.models.reference_layers import assert_equal_outputs_and_gradients, iterate_histories

TIMEZONE = "America/New_York"
RADII = {"month": 2, "weekday": 1, "day": 6, "hour": 5}


def compute_reference_periodic(model, tables, user, time):
    local_time, config = datetime.fromtimestamp(time // 10**9, ZoneInfo(TIMEZONE)), model.config
    slots = {
        "month": local_time.month - 1,
        "weekday": local_time.weekday(),
        "day": local_time.day - 1,
        "hour": local_time.hour,
    }
    total = torch.zeros_like(user)
    for name, encoder in model.aspects.items():
        p = tables[name] * (encoder.taste(user) if config.personalise else 1)
        radii = range(RADII[name] + 1 if config.gradual else 1)
        m = torch.stack([torch.stack([p[(slots[name] + o) % len(p)] for o in range(-j, j + 1)]).mean(0) for j in radii])
        v = (m @ p[slots[name]] / config.dim**0.5).softmax(0) @ m
        total = total + (model.aspect_query(user) @ v).sigmoid() * v
    return total


def compute_time_encoded_item(model, tables, item, time):
    d, hours = model.config.dim, time / 3600e9
    TE = [sinusoid(hours / 10_000 ** (2 * a / d)) for a in range(d // 2) for sinusoid in (math.sin, math.cos)]
    return tables["item"][item] + model.alpha * torch.tensor(TE, dtype=torch.float64)


def compute_reference_timelyrec(model, tables, user_row, items, times, candidate, request_time):
    user, config = model.everyone + tables["user"][user_row], model.config
    T, Hist = compute_reference_periodic(model, tables, user, request_time), torch.zeros_like(user)
    for item, time in [event for event in zip(items, times.tolist(), strict=True) if event[1] < request_time][
        -config.recent :
    ]:
        c = (
            (1 + F.cosine_similarity(T, compute_reference_periodic(model, tables, user, time), dim=0)) / 2
            if config.time_attention
            else 1
        )
        Hist = Hist + c * compute_time_encoded_item(model, tables, item, time)
    first_layer = torch.cat([model.from_context.weight, model.from_item.weight], 1)
    features = torch.cat([user, T, Hist, compute_time_encoded_item(model, tables, candidate, request_time)])
    return model.head(first_layer @ features + model.from_context.bias)[0]


@pytest.mark.parametrize("request_delay", [0, 5000])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"personalise": False, "gradual": False, "recent": 2},
        {"calendar": [], "time_attention": False, "time_encoding": 0},
    ],
)
def test_timelyrec_matches_reference(settings, request_delay):
    model, _ = create_untrained_model("timelyrec", TIMEZONE, **settings)
    model.is_trained[[1, 3]] = True
    histories = create_histories(
        generate_sequences([1, 12, 2, 7], max_gap_seconds=40 * 86_400), request_delay=request_delay
    )
    histories, candidates = replace(histories, users=torch.tensor([0, 1, 2, -1])), torch.arange(8).view(4, 2)
    cases = list(
        zip([1, 0, 3, 0], iterate_histories(histories), candidates, histories.request_times.tolist(), strict=True)
    )
    assert_equal_outputs_and_gradients(
        model,
        lambda vectors: model.scores(histories, candidates, vectors).flatten(),
        lambda tables: torch.stack(
            [
                compute_reference_timelyrec(model, tables, row, *history, item, request_time)
                for row, history, items, request_time in cases
                for item in items
            ]
        ),
    )


def test_daily_dataset_has_no_hour_table():
    model = TimelyRec(TimelyRecConfig(), Catalogue(items=3, users=3, categories=1, timezone="UTC", is_daily=True))
    assert set(model.tables()) == {"item", "user", "month", "weekday", "day"}


def test_bundle_maps_user_ids_and_unknown_users_share_trained_row(tmp_path):
    """Every user alternates bread and one drink, so only the user id predicts the drink."""
    drinks = {"ann": "tea", "bob": "ale", "cy": "tea"}
    rows = [(user, drink if day % 2 else "bread", day * 86_400) for day in range(30) for user, drink in drinks.items()]
    settings = LOCAL_SETTINGS | {"train.max_steps": 300, "loss.time_negatives": False, "model.recent": 1}
    result = chronorec.run(create_log(rows), tmp_path, model="timelyrec", settings=settings, split="none")
    history = create_log([(user, "bread", 10 * 86_400) for user in ("ann", "bob", "new", "newer")])
    ann, bob, new, newer = chronorec.load(result.exported.bundle).recommend(history, top=1, at=11 * 86_400).to_pylist()
    assert (ann["item_id"], bob["item_id"]) == ("tea", "ale")
    assert new["score"] == pytest.approx(newer["score"]) != ann["score"]
