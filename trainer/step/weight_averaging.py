"""Updates of all weights that run a few times per epoch: table weight decay and the running average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from chronorec.embeddings.distributed.tensor_shards import ShardedState
from chronorec.embeddings.tables import Tables, get_weights_key
from chronorec.trainer.step.data_parallel import convert_to_shards

LIVE_PREFIX = "live/"  # checkpoint key prefix of the training weights, as opposed to their average
_UPDATES_PER_EPOCH, _MAX_STRIDE = 4, 500
_MIN_DECAY_STEPS = 32  # minimum steps for one epoch's decay; on a tiny dataset, decay would outweigh the gradients
_RECENCY_FACTOR = 4  # update n has weight 4 / n, so the average covers about the last quarter of training


class WeightAverager:
    def __init__(
        self, tower: dict[str, nn.Parameter], tables: Tables, keeps_average: bool, decay: float, steps_per_epoch: int
    ) -> None:
        """`decay` is the tables' weight decay per epoch."""
        self.tower, self.tables, self.decay = tower, tables, decay
        self.stride = min(max(steps_per_epoch // _UPDATES_PER_EPOCH, 1), _MAX_STRIDE)
        self.average: ShardedState = {
            name: [shard._replace(values=shard.values.detach().clone()) for shard in shards]
            for name, shards in (self._get_live_weights() if keeps_average else {}).items()
        }

    def limit_step(self, step: int, limit: int) -> int:
        """Return the first step after `step` at which the weights are decayed or averaged, or `limit` if earlier."""
        return min((step // self.stride + 1) * self.stride, limit) if self.decay or self.average else limit

    def update_after_step(self, step_count: int, batch_fraction: float) -> None:
        """Decay and average if due. `batch_fraction` is the last step's target count over the training event count."""
        if step_count % self.stride:
            return
        if self.decay:
            with self.tables.modify_state() as state:
                for shard in (shard for name in self.tables.tables for shard in state[get_weights_key(name)]):
                    shard.values.mul_(math.exp(-self.decay * min(batch_fraction, 1 / _MIN_DECAY_STEPS) * self.stride))
        for average, live in self._iterate_tensor_pairs():
            average.lerp_(live, weight) if (
                weight := _RECENCY_FACTOR * self.stride / step_count
            ) < 1 else average.copy_(live)

    def initialize_average(self, step_count: int) -> None:
        """Copy the live weights to the average if the first update has not happened yet."""
        for average, live in self._iterate_tensor_pairs() if step_count < self.stride else ():
            average.copy_(live)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        """Swap the averaged weights into the model, and restore the training weights on exit."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def get_state(self, live: ShardedState) -> ShardedState:
        """Return `live` with the average under the standard keys, and the training weights under `LIVE_PREFIX`."""
        return {**live, **{LIVE_PREFIX + name: live[name] for name in self.average}, **self.average}

    def _swap_weights(self) -> None:
        if not self.average:
            return
        with self.tables.modify_state():
            for average, live in self._iterate_tensor_pairs():
                live_copy = live.clone()
                live.copy_(average)
                average.copy_(live_copy)

    def _get_live_weights(self) -> ShardedState:
        tables = self.tables.get_state()
        names = (get_weights_key(table) for table in self.tables.tables)
        return {name: tables[name] for name in names} | dict(
            convert_to_shards({f"tower/{name}": weights for name, weights in self.tower.items()})
        )

    def _iterate_tensor_pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name, shards in self._get_live_weights().items() if self.average else ():
            for average, live in zip(self.average[name], shards, strict=True):
                yield average.values, live.values.detach()
