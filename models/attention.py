"""Attention over a jagged batch. Histories of similar length are grouped to minimise padding."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chronorec.embeddings.tables import gather_rows
from chronorec.events.batch import Histories, TraceableProperty
from chronorec.events.jagged import Ints
from chronorec.events.tensors import move_tensors

_MIN_GROUP_LENGTH = 4
_MAX_PAIRS_PER_TOKEN = 96


class LengthGroups:
    """Histories grouped by length, so that tokens occupy over half of each right-padded row.

    With static shapes there is one group, of `histories.padded_length` columns.
    """

    def __init__(self, histories: Histories) -> None:
        self.shapes: list[tuple[int, int]] = []
        if histories.padded_length:
            indexes = self._index_one_group(histories, histories.padded_length)
        else:
            indexes = move_tensors(self._index_groups(histories.host_offsets), histories.items.device)
        self._token_indexes, self._padded_indexes, self._is_real, self._order = indexes

    def _index_one_group(self, histories: Histories, length: int) -> tuple[Tensor, ...]:
        self.shapes.append((len(histories), length))
        columns, lengths = torch.arange(length, device=histories.items.device), histories.lengths[:, None]
        return (
            (histories.offsets[:-1, None] + columns.minimum(lengths - 1)).flatten(),
            histories.owners * length + histories.positions,
            (columns < lengths).flatten(),
            torch.arange(len(histories), device=columns.device),
        )

    def _index_groups(self, offsets: Ints) -> tuple[Tensor, ...]:
        lengths = np.diff(offsets)
        size_classes = np.ceil(np.log2(np.maximum(lengths, _MIN_GROUP_LENGTH)))
        tokens, real_masks, order = [], [], []
        for size_class in np.unique(size_classes):
            history_indexes = np.flatnonzero(size_classes == size_class)
            order.append(history_indexes)
            positions = np.arange(lengths[history_indexes].max())
            self.shapes.append((len(history_indexes), len(positions)))
            # Padding repeats a history's last token, so padded values are finite and timestamps stay sorted.
            tokens.append(
                (offsets[history_indexes, None] + np.minimum(positions, lengths[history_indexes, None] - 1)).ravel()
            )
            real_masks.append((positions < lengths[history_indexes, None]).ravel())
        token_indexes, is_real = np.concatenate(tokens), np.concatenate(real_masks)
        padded_indexes = np.empty(offsets[-1], dtype=np.int64)
        padded_indexes[token_indexes[is_real]] = np.flatnonzero(is_real)
        return tuple(map(torch.from_numpy, (token_indexes, padded_indexes, is_real, np.concatenate(order))))

    def pad(self, values: Tensor) -> list[Tensor]:
        """Pad [T, ...] `values` to one [histories, length, ...] tensor per group."""
        return self._split_groups(gather_rows(values, self._token_indexes))

    def masks(self) -> list[Tensor]:
        """Return one [histories, length] mask per group, true at non-padding tokens."""
        return self._split_groups(self._is_real)

    def _split_groups(self, padded: Tensor) -> list[Tensor]:
        chunks = padded.split([row_count * length for row_count, length in self.shapes])
        return [chunk.unflatten(0, shape) for chunk, shape in zip(chunks, self.shapes, strict=True)]

    def unpad(self, groups: Sequence[Tensor]) -> Tensor:
        return gather_rows(torch.cat([group.flatten(0, 1) for group in groups]), self._padded_indexes)

    def deal(self, values: Tensor) -> Sequence[Tensor]:
        """Split per-history [B, ...] `values` into one [histories, ...] tensor per group."""
        if len(self.shapes) == 1:
            return [values]
        return gather_rows(values, self._order).split([row_count for row_count, _ in self.shapes])

    def collect(self, groups: Sequence[Tensor]) -> Tensor:
        return groups[0] if len(groups) == 1 else gather_rows(torch.cat(list(groups)), self._order.argsort())


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape [histories, length, d] to [histories, heads, length, d / heads]."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def build_causal_mask(length: int, device: torch.device) -> Tensor:
    """Return a [length, length] mask that is true where the column index exceeds the row index."""
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


class CausalAttention:
    """Causal attention, [T, 3d] -> [T, d], over one batch. All layers of a tower share one instance."""

    def __init__(self, histories: Histories, heads: int, max_length: int) -> None:
        self.histories, self.heads, self.max_length = histories, heads, max_length

    def __call__(self, qkv: Tensor) -> Tensor:
        qkv = qkv.unflatten(1, (3, self.heads, -1))
        if not qkv.is_cpu and qkv.dtype == torch.bfloat16 and _supports_flash_attention(qkv.shape[3]):
            from torch.nn.attention.varlen import varlen_attn

            (query, key, value), offsets, max_length = qkv.unbind(1), self.histories.offsets.int(), self.max_length
            return cast(
                Tensor, varlen_attn(query, key, value, offsets, offsets, max_length, max_length, window_size=(-1, 0))
            ).flatten(1)
        if len(self.histories) == 1:
            return _compute_padded_attention(qkv[None])[0].flatten(1)
        # Loading the Numba kernel takes about a second, which only training amortises.
        if qkv.requires_grad and qkv.is_cpu and qkv.dtype == torch.float32 and self._pair_count is not None:
            from chronorec.models.kernels.numba_kernels import JaggedAttention

            return JaggedAttention.apply(qkv, self.histories.host_offsets, self._pair_count).flatten(1)
        # Padding follows the real tokens, so the causal mask also masks it.
        return self._groups.unpad([_compute_padded_attention(group) for group in self._groups.pad(qkv)]).flatten(1)

    @TraceableProperty
    def _groups(self) -> LengthGroups:
        return LengthGroups(self.histories)

    @TraceableProperty
    def _pair_count(self) -> int | None:
        """The number of causal token pairs; None unless the single-threaded Numba kernel is faster than PyTorch."""
        if self.histories.padded_length:
            return None
        lengths = np.diff(self.histories.host_offsets)
        pair_count, token_count = int((lengths * (lengths + 1)).sum()) // 2, len(self.histories.items)
        return pair_count if pair_count * torch.get_num_threads() <= _MAX_PAIRS_PER_TOKEN * token_count else None


def _supports_flash_attention(head_width: int) -> bool:
    return head_width % 8 == 0 and head_width <= 128


def _compute_padded_attention(qkv: Tensor) -> Tensor:
    """Apply causal attention: [histories, length, 3, heads, width] -> [histories, length, heads, width]."""
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
