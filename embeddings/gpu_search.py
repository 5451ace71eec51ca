"""Exact inner-product search in PyTorch, for GPUs. Results equal those of a flat Faiss index, up to rounding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chronorec.events.jagged import Floats, Ints

_BLOCK_SIZE = 64
_MAX_SCORE_BYTES = 2**31
_MIN_BLOCKS_PER_CANDIDATE = 8  # with fewer, the fp16 pass saves nothing
# Of an inner product of two vectors of norm at most 1. Both inputs and the output each round by at most 2^-11.
_MAX_FP16_ERROR = 3.3 * 2**-11


def fits_on_gpu(byte_count: int, device: torch.device) -> bool:
    """Return whether `device` is a GPU with free memory for `byte_count` bytes of vectors, an fp16 copy and scores."""
    if device.type != "cuda":
        return False
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 3 * byte_count + 2 * _MAX_SCORE_BYTES <= torch.cuda.mem_get_info(device)[0] + cached_bytes


class TorchShard:
    """An index shard that implements the subset of `faiss.Index` that `ShardedIndex` uses.

    An fp16 pass selects candidates, which are rescored in fp32. If the error bound of that pass does not prove
    a query's result exact, the query is searched again in fp32.
    """

    def __init__(self, items: Ints, vectors: Tensor) -> None:
        self.items, self.vectors, self.ntotal = torch.tensor(items, device=vectors.device), vectors, len(items)
        self.max_norm = F.pad(vectors.norm(dim=1), (0, 1), value=torch.finfo().tiny).max()
        # Tensor cores need sizes that are multiples of 8.
        padding = (0, -vectors.shape[1] % 8, 0, -self.ntotal % (8 * _BLOCK_SIZE))
        self.half_vectors = F.pad((vectors / self.max_norm).half(), padding)

    def search(self, queries: Floats, k: int) -> tuple[Floats, Ints]:
        """Return [queries, k] scores and items, best first. Entries beyond `ntotal` are minus infinity and -1."""
        device_queries, result_count = torch.tensor(queries, device=self.vectors.device), min(k, self.ntotal)
        candidate_count = 2 * result_count + 32
        if candidate_count * _BLOCK_SIZE * _MIN_BLOCKS_PER_CANDIDATE > self.ntotal:
            scores, rows = self._search_fp32(device_queries, result_count)
        else:
            chunks = device_queries.split(max(_MAX_SCORE_BYTES // (2 * self.ntotal), 1))
            results = [self._search_fp16(chunk, result_count, candidate_count) for chunk in chunks]
            scores, rows, is_proven = map(torch.cat, zip(*results, strict=True))
            unproven_indexes = (~is_proven).nonzero()[:, 0]
            scores[unproven_indexes], rows[unproven_indexes] = self._search_fp32(
                device_queries[unproven_indexes], result_count
            )
        scores, items = (
            F.pad(scores, (0, k - result_count), value=-torch.inf),
            F.pad(self.items[rows], (0, k - result_count), value=-1),
        )
        return scores.cpu().numpy(), items.cpu().numpy()

    def _search_fp32(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        chunks = queries.split(max(_MAX_SCORE_BYTES // (4 * self.ntotal + 1), 1))
        scores, rows = zip(*((chunk @ self.vectors.T).topk(k) for chunk in chunks), strict=True)
        return torch.cat(scores), torch.cat(rows)

    def _search_fp16(self, queries: Tensor, k: int, candidate_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the top `k` scores and rows, and whether each query's result is proven exact."""
        norms = queries.norm(dim=1, keepdim=True).clamp(min=torch.finfo().tiny)
        fp16_scores = F.pad((queries / norms).half(), (0, -queries.shape[1] % 8)) @ self.half_vectors.T
        fp16_scores[:, self.ntotal :] = -torch.inf
        # The best n items lie in the n blocks with the highest maxima. Block j holds rows j, j + block_count...
        block_count = fp16_scores.shape[1] // _BLOCK_SIZE
        blocks = (
            fp16_scores.unflatten(1, (_BLOCK_SIZE, block_count)).amax(1).topk(candidate_count, sorted=False).indices
        )
        block_rows = (blocks[:, :, None] + block_count * torch.arange(_BLOCK_SIZE, device=blocks.device)).flatten(1)
        candidate_fp16_scores, columns = fp16_scores.gather(1, block_rows).topk(candidate_count, sorted=False)
        candidates = block_rows.gather(1, columns)
        scores, columns = (self.vectors[candidates] @ queries[:, :, None])[:, :, 0].topk(k)
        excluded_score_bound = (candidate_fp16_scores.amin(1).float() + _MAX_FP16_ERROR) * norms[:, 0] * self.max_norm
        return scores, candidates.gather(1, columns), scores[:, -1] > excluded_score_bound
