"""The experiments behind docs/results.md, as data. `reproduce.py` runs them, and `tables.py` prints them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

LOGS = {
    "Beauty": "amazon/beauty.csv.gz",
    "Sports": "amazon/sports.csv.gz",
    "Beauty, TiCoSeRec's order": "amazon/beauty-ticoserec.csv.gz",
    "Sports, TiCoSeRec's order": "amazon/sports-ticoserec.csv.gz",
    "MovieLens": "movielens-small/ratings.csv",
    "Online Retail": "online-retail/online-retail.csv.gz",
}
TUNING_OPTIONS = {"trials": 6, "budget": "140s"}


@dataclass(frozen=True)
class Row:
    model: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    logs: Sequence[str] = ()  # default: all of the study's logs
    seeds: int = 1
    tuned: bool = False
    users: str | None = None  # the half of the users to train on: "uniform", "uneven" or "random"


@dataclass(frozen=True)
class Study:
    logs: Sequence[str]
    rows: Mapping[str, Row]
    metrics: Sequence[str] = ("ndcg@10",)
    recipe: str | None = None  # a name in benchmarks/recipes; None uses the default settings
    split: str = "time"  # a split in the recipe overrides this
    part: str = "test"
    baseline: bool = True


class Experiment(NamedTuple):
    study: str
    row: str
    log: str
    seed: int


def create_ablation_rows(model: str, ablations: Mapping[str, Mapping[str, Any]], **fields: Any) -> dict[str, Row]:
    return {
        f"`{model}` without {component}": Row(model, settings, **fields) for component, settings in ablations.items()
    }


def create_default_rows(*models: str, **fields: Any) -> dict[str, Row]:
    return {f"`{model}`": Row(model, **fields) for model in models}


_MAIN_LOGS = ("Beauty", "Sports", "MovieLens", "Online Retail")
_TICOSEREC_LOGS = ("Beauty, TiCoSeRec's order", "Sports, TiCoSeRec's order")
_DIM_64 = {"model.dim": 64}
_CHRONO_LOSS = {"loss.negatives": 2048}  # chrono's default
_INFREQUENT_VALIDATION = {"train.validate_every": 300, "train.patience": 3}
STUDIES = {
    "leave-one-out": Study(
        ("Beauty", "Sports"),
        create_default_rows("chrono", settings=_INFREQUENT_VALIDATION, seeds=3)
        | create_ablation_rows(
            "chrono", {"the request time": _INFREQUENT_VALIDATION | {"model.request_time": False}}, seeds=3
        ),
        ("ndcg@10", "hr@10"),
        split="leave-one-out",
    ),
    "by-time": Study(
        _MAIN_LOGS,
        create_default_rows("chrono", seeds=3)
        | {f"`{name}`, tuned": Row(name, _CHRONO_LOSS, tuned=True) for name in ("sasrec", "hstu")},
    ),
    "chrono-parts": Study(
        ("Beauty", "MovieLens", "Online Retail"),
        create_default_rows("chrono", settings=_DIM_64)
        | {
            f"Without {component}": Row("chrono", _DIM_64 | {key: value}, logs)
            for component, key, value, *logs in (
                ("memories", "model.memories", 0, "Beauty", "MovieLens"),
                ("the trend", "model.trend", False, "Beauty", "MovieLens", "Online Retail"),
                ("popularity", "model.popularity", False, "Beauty", "MovieLens"),
                ("input vectors", "model.own_inputs", False, "Beauty", "MovieLens"),
                ("gaps", "model.gaps", False, "Beauty", "MovieLens"),
                ("shuffled ties", "model.shuffle", False, "Beauty", "Online Retail"),
                ("repeats", "model.repeats", False, "Online Retail"),
                ("averaged weights", "train.average", False, "Beauty", "MovieLens"),
                ("decay of tables", "tables.weight_decay", 0, "Beauty", "MovieLens"),
            )
        },
        part="validation",
        baseline=False,
    ),
    "chrono-parts-leave-one-out": Study(
        ("Beauty",),
        create_default_rows("chrono", settings=_DIM_64 | _INFREQUENT_VALIDATION)
        | {
            f"Without {component}": Row("chrono", _DIM_64 | _INFREQUENT_VALIDATION | {key: 0})
            for component, key in (
                ("input vectors", "model.own_inputs"),
                ("popularity", "model.popularity"),
                ("periods", "model.periods"),
            )
        },
        split="leave-one-out",
        part="validation",
        baseline=False,
    ),
    "ticoserec": Study(
        _TICOSEREC_LOGS,
        create_default_rows("ticoserec", "coserec", "sasrec")
        | create_ablation_rows(
            "ticoserec", {"the exemption of uniform users": {"augment.uniform_share": 0}}, logs=_TICOSEREC_LOGS[:1]
        ),
        ("ndcg@10", "hr@10"),
        "ticoserec",
    ),
    "uniformity": Study(
        _TICOSEREC_LOGS[:1],
        {f"The {half} half": Row("sasrec", users=half) for half in ("uniform", "random", "uneven")},
        ("ndcg@10", "hr@10"),
        "ticoserec",
        baseline=False,
    ),
    "pimi": Study(
        ("Beauty",),
        create_default_rows("pimi", "comirec-sa", "comirec-dr", "mind")
        | create_ablation_rows(
            "pimi",
            {"periodicity": {"model.periodicity": False}, "interactivity": {"model.layers": 0}}
            | {"the centre": {"model.centre": False}},
        ),
        ("recall@50", "ndcg@50", "hr@50"),
        "comirec",
    ),
    "tiseqrec": Study(
        ("Beauty",),
        create_default_rows("tiseqrec", "tisasrec", "sasrec")
        | create_ablation_rows(
            "tiseqrec",
            {"the local branch": {"model.branches": "global"}, "the global branch": {"model.branches": "local"}}
            | {"the gate": {"model.gate": False}, "shared embeddings": {"augment.swap": 0}},
        ),
        ("ndcg@10", "hr@10"),
        "tiseqrec",
    ),
    "surge": Study(
        ("Beauty",),
        create_default_rows("surge", "din", "dien", "gru4rec")
        | create_ablation_rows(
            "surge",
            {"fusion": {"model.fusion": False}, "the query score": {"model.query_aware": False}}
            | {"the cluster score": {"model.cluster_aware": False}, "the read-out": {"model.readout": False}}
            | {"regularisers": {"model.regularisation": 0}},
        ),
        ("gauc", "auc", "mrr", "ndcg@2"),
        "surge",
    ),
    "timelyrec-item": Study(
        ("MovieLens",),
        create_default_rows("timelyrec", settings={"evaluation.protocol": "timely-item"}),
        ("hr@10", "ndcg@10"),
        "timelyrec",
    ),
    "timelyrec-timing": Study(
        ("MovieLens",),
        create_default_rows("timelyrec")
        | create_ablation_rows(
            "timelyrec",
            {"the hour": {"model.calendar": "month,weekday,day"}, "personalisation": {"model.personalise": False}}
            | {"windows": {"model.gradual": False}, "time-based attention": {"model.time_attention": False}}
            | {"the time encoding": {"model.time_encoding": 0}},
        ),
        ("hr@10", "ndcg@10", "opening/hr@10"),
        "timelyrec",
    ),
}


def list_experiments() -> Iterator[Experiment]:
    for name, study in STUDIES.items():
        for label, row in study.rows.items():
            yield from (
                Experiment(name, label, log, seed) for log in row.logs or study.logs for seed in range(row.seeds)
            )
