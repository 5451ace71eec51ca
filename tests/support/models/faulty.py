"""Models that trigger the failure modes of the static step."""

import os

import torch

from chronorec.models.retrievers.sasrec import SASRec


class UndeclaredStaticShapes(SASRec):
    """Overrides a hook of a static-shape model with data-dependent shapes, and does not declare `static_shapes`."""

    def queries(self, histories, vectors):
        assert histories.is_real is None
        return super().queries(histories, vectors) + 0 * len(histories.items.unique())


class FailsWithStaticShapes(SASRec):
    """Raises RuntimeError on the last rank, at its fourth static step."""

    static_shapes = True
    call_count = 0

    def queries(self, histories, vectors):
        self.call_count += 1
        is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if histories.padded_length and is_last_rank and self.call_count == 4:
            raise RuntimeError("no capture\nand a second line")
        return super().queries(histories, vectors)


class ReadsOnHost(SASRec):
    """Declares `static_shapes` but reads a tensor on the host, so CUDA graph capture fails."""

    static_shapes = True

    def queries(self, histories, vectors):
        return super().queries(histories, vectors) + 0 * int(histories.lengths.max())


class NanLossAtStepSix(SASRec):
    """Has a NaN loss only at step 6, so later steps would update the weights again."""

    static_shapes = True

    def __init__(self, config, catalogue):
        super().__init__(config, catalogue)
        self.register_buffer("step", torch.zeros(()), persistent=False)

    def training_queries(self, batch, vectors):
        self.step += 1
        return self.queries(batch.histories, vectors) * torch.where(self.step == 6, torch.nan, 1), 0.0
