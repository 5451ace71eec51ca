"""Run settings. In increasing precedence: global defaults, model defaults, `Model.suited_to`, recipe, user."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from chronorec.embeddings.distributed.process_group import DEFAULT_TIMEOUT_SECONDS
from chronorec.embeddings.tables import TablesConfig
from chronorec.evaluation.evaluator import EvaluationConfig
from chronorec.evaluation.protocols import PROTOCOLS, Protocol
from chronorec.events.dataset.reader import DatasetManifest
from chronorec.events.errors import UserError, create_unknown_name_error
from chronorec.events.storage.records import Record
from chronorec.models.augmentation.augmenter import AugmentConfig
from chronorec.models.base import LogTraits, Ranker
from chronorec.models.registry import DEFAULT_MODEL, AnyModelConfig, get_model_class
from chronorec.trainer.recipes import Settings, flatten_settings, read_recipe

MAX_FULL_SOFTMAX_ITEMS = 200_000
MAX_NEGATIVES_PER_TARGET = 256
_MAX_BATCH_TARGETS, _MAX_BATCH_WINDOWS = 8192, 2048  # limits of the default batch: causal models, other models
_parse_bool = TypeAdapter(bool).validate_python
# A warm start converges sooner, and the source run's step and epoch limits were set for more events.
_WARM_START_DEFAULTS = {"train.patience": 2, "train.max_steps": None, "train.max_epochs": None}

Switch = Annotated[
    Literal["auto"] | bool, WrapValidator(lambda value, _: value if value == "auto" else _parse_bool(value))
]


class LossConfig(Record):
    kind: Literal["sampled-softmax", "full-softmax", "binary"] = "sampled-softmax"
    # The size of the shared pool for a retriever under sampled softmax; otherwise the count per target.
    negatives: Annotated[int, Field(gt=0, le=2**20)] | None = None
    sampling: Literal["mixed", "log-uniform"] = "mixed"
    uniform_share: Annotated[float, Field(ge=0, le=1)] = 0.5  # of a mixed pool; the rest are in-batch targets
    logq: bool = True
    time_negatives: bool = False

    def get_negative_count(self, per_target: bool) -> int:
        return self.negatives or (1 if self.kind == "binary" else 4 if per_target else 1024)

    def check_item_count(self, trained_item_count: int) -> None:
        if self.kind == "full-softmax" and trained_item_count > MAX_FULL_SOFTMAX_ITEMS:
            raise UserError(
                f"loss.kind=full-softmax supports at most {MAX_FULL_SOFTMAX_ITEMS:,} items, but the dataset has "
                f"{trained_item_count:,}. Use loss.kind=sampled-softmax."
            )


class TrainConfig(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    batch_size: PositiveInt | None = None  # windows in the global batch; default: derived from the dataset
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 0.003
    weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    average: bool = False  # evaluate and export a running average of the weights
    max_steps: PositiveInt | None = None
    max_epochs: PositiveInt | None = None  # see `Config.get_last_step`
    validates: bool = Field(True, alias="validate")
    validate_every: PositiveInt | None = None  # in steps; default: about one epoch
    patience: PositiveInt = 5  # stop after this many validations without a relative gain of `min_gain`
    min_gain: NonNegativeFloat = 0.01
    final_epochs: PositiveInt = 3  # epochs over the held-out events in a final fit
    parallel: Literal["ddp", "fsdp"] = "ddp"
    # See `resolve_execution` for these three.
    static_shapes: Switch = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the tower's arithmetic; weights are always fp32
    compile: Switch = "auto"
    timeout: PositiveFloat = DEFAULT_TIMEOUT_SECONDS


class DataConfig(Record):
    reader: Literal["pyarrow", "petastorm"] = "pyarrow"


class CheckpointConfig(Record):
    every_steps: PositiveInt | None = None  # see `Schedule.checkpoint_interval`


class Config(Record):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: AnyModelConfig
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    tables: TablesConfig = TablesConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @model_validator(mode="after")
    def _check_model_compatibility(self) -> Self:
        name, loss, model = self.model.name, self.loss, get_model_class(self.model.name)
        if self.augment.views != "none" and (self.ranks_candidates or not model.causal):
            raise ValueError(f"augment.views needs a causal retriever, which {name} is not")
        if loss.time_negatives and not (self.ranks_candidates and model.uses_request_time):
            raise ValueError(f"loss.time_negatives needs a ranker that uses the request time, which {name} is not")
        if self.ranks_candidates and loss.kind == "full-softmax":
            raise ValueError(f"{name} is a ranker, too slow for loss.kind=full-softmax. Use sampled-softmax or binary")
        if self.negatives_per_target and (loss.negatives or 0) > MAX_NEGATIVES_PER_TARGET:
            raise ValueError(
                f"loss.negatives ({loss.negatives}) must be at most {MAX_NEGATIVES_PER_TARGET} for a ranker or "
                "loss.kind=binary, which sample negatives per target"
            )
        if self.train.compile is True and self.train.precision == "fp32":
            raise ValueError(
                "train.compile needs train.precision=bf16: in fp32, attention does not compile to one graph"
            )
        self.get_protocol()
        return self

    @property
    def ranks_candidates(self) -> bool:
        return issubclass(get_model_class(self.model.name), Ranker)

    @cached_property
    def negatives_per_target(self) -> bool:
        return self.ranks_candidates or self.loss.kind == "binary"

    def get_protocol(self, name: str | None = None) -> Protocol:
        """Return the protocol `name`; by default, the configured one or the default for the kind of model."""
        name = name or self.evaluation.protocol or ("sampled" if self.ranks_candidates else "full")
        if name not in PROTOCOLS:
            raise create_unknown_name_error("protocol", name, PROTOCOLS)
        if self.ranks_candidates and PROTOCOLS[name].ranks_catalogue:
            raise UserError(
                f"{self.model.name} is a ranker, too slow to rank the whole catalogue. Use --protocol sampled."
            )
        return PROTOCOLS[name]

    def flatten_settings(self) -> dict[str, Any]:
        return flatten_settings(self.model_dump(mode="json"))

    def get_batch_size(self, dataset: DatasetManifest) -> int:
        """Return `train.batch_size`, or a default with a similar target count on any dataset (more on large ones)."""
        if self.train.batch_size:
            return self.train.batch_size
        counts = dataset.counts
        target_count = counts.train_events - counts.train_users
        if not get_model_class(self.model.name).causal:
            return _round_to_power_of_two(min(max(target_count / 256, 64), _MAX_BATCH_WINDOWS))
        targets_per_window = min(max(target_count / counts.train_users, 1), self.model.max_length)
        return _round_to_power_of_two(min(max(target_count / 100, 256), _MAX_BATCH_TARGETS) / targets_per_window)

    def get_max_batch_size(self) -> int:
        """Return the default batch size for a very large dataset with long histories."""
        is_causal = get_model_class(self.model.name).causal
        return _round_to_power_of_two(_MAX_BATCH_TARGETS / self.model.max_length) if is_causal else _MAX_BATCH_WINDOWS

    def get_last_step(self, steps_per_epoch: int, validates: bool) -> int:
        """Return the step at which training ends, unless early stopping ends it sooner."""
        epochs, steps = self.train.max_epochs, self.train.max_steps
        if not epochs and not steps:
            epochs = 200 if validates else 20
        return min(limit for limit in (steps, epochs and epochs * steps_per_epoch) if limit)

    def get_validation_interval(self, steps_per_epoch: int) -> int:
        return self.train.validate_every or min(max(steps_per_epoch, 50), 2000)


def _round_to_power_of_two(value: float) -> int:
    return 1 << max(int(value * 2**0.5).bit_length() - 1, 0)


def build_config(
    model: str | None = None,
    recipe: str | Path | None = None,
    settings: Settings | None = None,
    base: Config | None = None,
    log: LogTraits | None = None,
) -> Config:
    """Merge the defaults, `recipe` and `settings` into a validated config.

    `base` is the config of a run to continue; its settings replace the defaults. If `log` is None, `Model.suited_to`
    is skipped, which is sufficient to validate the settings before the dataset exists.
    """
    overrides = (read_recipe(recipe).settings if recipe else {}) | flatten_settings(settings or {})
    name = overrides["model.name"] = model or str(
        overrides.get("model.name", base.model.name if base else DEFAULT_MODEL)
    )
    if base and base.model.name == name:
        overrides = base.flatten_settings() | _WARM_START_DEFAULTS | overrides
    defaults = Config.model_validate({"model": {"name": name}}).flatten_settings()
    nested: dict[str, Any] = {}
    dataset_defaults = get_model_class(name).suited_to(log) if log else {}
    for key, value in {**get_model_class(name).defaults, **dataset_defaults, **overrides}.items():
        if key not in defaults:
            raise create_unknown_name_error(
                "setting" if not key.startswith("model.") else f"{name} setting", key, defaults
            )
        if isinstance(value, str) and isinstance(defaults[key], list):
            value = re.findall(r"[\w.-]+", value)
        elif defaults[key] is None and value in ("auto", "none"):
            value = None
        section, _, field = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(part for part in first_error["loc"] if isinstance(part, str))
        if first_error["type"] == "value_error":
            raise UserError(f"{first_error['ctx']['error']}.") from None
        raise UserError(f"The setting {key} cannot be {first_error['input']!r}. {first_error['msg']}.") from None
