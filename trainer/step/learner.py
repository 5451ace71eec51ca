"""A model with its tables, negative sampler and optimizer: the state that training steps change."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from chronorec.embeddings.backends.factory import build_tables
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.distributed.tensor_shards import ShardedState
from chronorec.events.batch import Batch
from chronorec.events.dataset.reader import Dataset
from chronorec.events.loader.batch_loader import BatchLoader, WindowSpec, count_windows
from chronorec.models.augmentation.augmenter import Augmenter, swap_items
from chronorec.models.base import Catalogue
from chronorec.models.layers import Dropout
from chronorec.models.registry import build_model
from chronorec.trainer.config import Config
from chronorec.trainer.step.data_parallel import convert_to_shards, get_tower_state, wrap_data_parallel
from chronorec.trainer.step.execution import resolve_execution
from chronorec.trainer.step.negatives import NegativeSampler
from chronorec.trainer.step.objective import Objective
from chronorec.trainer.step.weight_averaging import LIVE_PREFIX, WeightAverager

_STEP_STREAM = 0xD809  # separates this random stream from others with the same seed


class Learner:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        ranks: DistributedContext,
        catalogue: Catalogue | None = None,
        since: int | None = None,
    ) -> None:
        """For a warm start, `since` restricts training to windows that end in an event at or after that timestamp."""
        if since is not None:
            config = config.model_copy(update={"tables": config.tables.scale_for_warm_start()})
        self.config = config
        self.ranks = ranks
        torch.manual_seed(config.seed)
        self.model = build_model(config.model, catalogue or Catalogue.from_dataset(dataset)).to(ranks.device)
        self.tables = build_tables(self.model.tables(), config.model.dim, config.tables, config.seed, ranks)
        self.augmenter = Augmenter(config.augment, dataset, config.model.max_length)
        self.negative_sampler = NegativeSampler(
            config.loss, dataset.item_counts, config.seed, ranks, config.negatives_per_target
        )
        if any(isinstance(layer, Dropout) for layer in self.model.modules()):
            Dropout()(torch.ones(1, device=ranks.device))  # load its kernel now, not during the first step
        self.execution = execution = resolve_execution(config, ranks)
        for module in self.model.compilable() if execution.compile is True and not execution.static_shapes else ():
            module.compile(dynamic=True)
        self.objective = Objective(self.model, config)
        # The static step all-reduces the tower's gradients itself, outside its CUDA graphs.
        self.replica: nn.Module = (
            self.objective
            if execution.static_shapes
            else wrap_data_parallel(self.objective, config.train.parallel, ranks)
        )
        self.generators = [torch.default_generator]
        if ranks.device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self.parameters = {name: weights for name, weights in self.model.named_parameters() if weights.requires_grad}
        self.optimizer = self._create_optimizer() if self.parameters else None
        window_spec = WindowSpec(config.model.max_length, self.model.causal, config.loss.time_negatives, since or 0)
        window_counts = ranks.sum_array(count_windows(dataset, window_spec, ranks.rank, ranks.size))
        self.loader = BatchLoader(
            dataset, window_spec, window_counts, config.get_batch_size(dataset.manifest), config.seed
        )
        self.averager = WeightAverager(
            self.parameters, self.tables, config.train.average, config.tables.weight_decay, self.loader.steps_per_epoch
        )

    def fit_statistics(self) -> None:
        """Compute the model's and augmenter's statistics of the training events. A resumed run loads them instead."""
        self.model.fit(self.loader.dataset)
        self.augmenter.fit_statistics(self.config.seed)

    @property
    def is_trainable(self) -> bool:
        return bool(self.parameters or self.tables.tables) and self.loader.window_count > 0

    def _create_optimizer(self) -> torch.optim.Optimizer:
        train = self.config.train
        options: dict[str, Any] = {"lr": train.learning_rate, "weight_decay": train.weight_decay}
        if train.optimizer == "adam":
            return torch.optim.AdamW(self.parameters.values(), fused=True, **options)
        # Only a fused optimizer can skip its update on the device, and FSDP has no fused SGD.
        return torch.optim.SGD(self.parameters.values(), fused=self.execution.static_shapes, **options)

    def fall_back_to_dynamic_step(self) -> None:
        """Switch to the dynamic step without `torch.compile` or Triton, which may have failed. This is a collective."""
        self.execution = replace(self.execution, static_shapes=False, compile=False)
        self.objective.may_use_triton = False
        self.model.zero_grad()
        self.replica = wrap_data_parallel(self.objective, self.config.train.parallel, self.ranks)

    def seed_generators(self, step: int) -> None:
        """Seed the generators from `step` and the rank, so that checkpoints need not store generator state."""
        entropy = [self.config.seed, _STEP_STREAM, step, self.ranks.rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        for generator in self.generators:
            generator.manual_seed(seed)

    def augment_batch(self, batch: Batch) -> Batch:
        """Apply the model's `augment`, then `augment.swap`. Swapping is last because targets may derive from inputs."""
        batch = self.model.augment(replace(batch, histories=self.model.hide_undeclared_inputs(batch.histories)))
        if swap_probability := self.config.augment.swap:
            batch = replace(batch, histories=swap_items(batch.histories, swap_probability, self.negative_sampler.items))
        return batch

    def enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.ranks.device.type, torch.bfloat16, enabled=self.execution.precision == "bf16")

    def update_tower(self, step: Tensor | int, is_halted: Tensor | None = None) -> None:
        """Apply and clear the tower's gradients. If the scalar `is_halted` is 1, the update is a no-op."""
        if not self.optimizer:
            return
        train, group = self.config.train, self.optimizer.param_groups[0]
        if train.warmup_steps:
            warmup_factor = (step + 1) / (train.warmup_steps + 1)
            group["lr"] = train.learning_rate * (
                warmup_factor.clamp(max=1) if isinstance(warmup_factor, Tensor) else min(warmup_factor, 1)
            )
        group["capturable"] = self.ranks.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self.optimizer.found_inf = is_halted  # type: ignore[attr-defined]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def get_state(self) -> ShardedState:
        """Return all tensors that a checkpoint stores."""
        tensors = {f"augmentation/{name}": values for name, values in self.augmenter.get_state().items()}
        for name, parameter in self.parameters.items():
            tensors |= {f"adam/{name}/{kind}": values for kind, values in self._get_adam_state(parameter).items()}
        return self.averager.get_state(
            {**get_tower_state(self.model), **self.tables.get_state(), **convert_to_shards(tensors)}
        )

    def get_inherited_state(self) -> ShardedState:
        """Return the tensors that a warm start loads from its source. The source's average becomes the live weights."""
        state = self.get_state()
        excluded_prefixes = (LIVE_PREFIX, "augmentation/")
        return {
            name: state.get(LIVE_PREFIX + name, shards)
            for name, shards in state.items()
            if not name.startswith(excluded_prefixes)
        }

    def _get_adam_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if not isinstance(self.optimizer, torch.optim.AdamW):
            return {}
        # Adam creates its state lazily, so allocate it here for a checkpoint to be loaded into.
        state = self.optimizer.state[parameter]
        if not state:
            state.update(
                step=torch.zeros((), device=self.ranks.device),
                exp_avg=torch.zeros_like(parameter),
                exp_avg_sq=torch.zeros_like(parameter),
            )
        return state
