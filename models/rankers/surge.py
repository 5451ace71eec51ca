"""SURGE (Chang et al., SIGIR 2021): graph convolution over similar items, graph pooling, then an AUGRU.

Tensors are [histories, n, candidates, d]. The graph, the cluster scores and the projections do not depend on the
candidate, and are computed once per history.
"""

from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from chronorec.embeddings.tables import Vectors
from chronorec.events.batch import Batch, Histories
from chronorec.models.attention import LengthGroups
from chronorec.models.base import Catalogue, Ranker, WithCategories
from chronorec.models.kernels.onednn_matmul import Linear
from chronorec.models.layers import SCORE_BOUND
from chronorec.models.modules.ranking_layers import (
    AUGRU,
    PairScorer,
    RankerConfig,
    build_prediction_head,
    compute_masked_softmax,
)

TIE_TOLERANCE = 1e-5  # similarities this close to the threshold equal it, so rounding cannot drop an edge


class SURGEConfig(RankerConfig):
    heads: PositiveInt = 2  # of the similarity metric
    edge_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    # Thresholding has no gradient, so the metric is trained only if similarities also weight the edges.
    learn_metric: bool = True
    pooling: Literal["assign", "topk"] = "assign"
    clusters: PositiveInt = 5
    regularisation: NonNegativeFloat = 1e-3  # the weight of each of the three losses of pooling="assign"
    fusion: bool = True
    cluster_aware: bool = True
    query_aware: bool = True
    readout: bool = True


class PooledGraph(NamedTuple):
    nodes: Tensor  # [B, c, C, d] in chronological order
    attention: Tensor  # [B, c, C]
    is_real: Tensor  # [B, c, C]
    summary: Tensor  # [B, C, d]
    penalty: Tensor  # [B]


def propagate_over_graph(graph: Tensor, x: Tensor) -> Tensor:
    """Multiply the [B, n, n] `graph` by the [B, n, ...] node features `x`."""
    return (graph @ x.flatten(2)).view(x.shape)


class SURGE(WithCategories[SURGEConfig], Ranker[SURGEConfig]):
    """Graph convolution and pooling over the history, followed by an AUGRU."""

    config_class = SURGEConfig
    static_shapes = True

    def __init__(self, config: SURGEConfig, catalogue: Catalogue) -> None:
        super().__init__(config, catalogue)
        dim, uses_assignment = config.dim, config.pooling == "assign"
        learns_metric = config.learn_metric and config.fusion
        self.metric = nn.Parameter(1 + 0.1 * torch.randn(config.heads, dim), requires_grad=learns_metric)
        self.cluster_score = (
            KeyedScorer(dim) if config.cluster_aware and (config.fusion or not uses_assignment) else None
        )
        self.query_score = KeyedScorer(dim) if config.query_aware else None
        self.aggregate = Linear(dim, dim, bias=False) if config.fusion else None
        self.assign = Linear(dim, config.clusters, bias=False) if uses_assignment else None
        self.step_score = None if uses_assignment else KeyedScorer(dim)
        self.evolution = AUGRU(dim, "published" if uses_assignment else "code")
        self.head = build_prediction_head((4 if config.readout else 2) * dim)

    def scores(self, histories: Histories, candidates: Tensor, vectors: Vectors) -> Tensor:
        return self._run_tower(histories, candidates, vectors, with_penalty=False)[0]

    def training_scores(self, batch: Batch, candidates: Tensor, vectors: Vectors) -> tuple[Tensor, Tensor]:
        scores, penalty = self._run_tower(batch.histories, candidates, vectors, self.config.regularisation > 0)
        return scores, self.config.regularisation * batch.histories.sum_real(penalty)

    def _run_tower(
        self, histories: Histories, candidates: Tensor, vectors: Vectors, with_penalty: bool
    ) -> tuple[Tensor, Tensor]:
        items, query = self.item_vectors(histories.items, vectors), self.item_vectors(candidates, vectors)
        groups = LengthGroups(histories)
        pooled_groups = [
            self._fuse_and_pool(x, queries[:, None], is_real, with_penalty)
            for x, queries, is_real in zip(groups.pad(items), groups.deal(query), groups.masks(), strict=True)
        ]
        pooled = PooledGraph(*map(groups.collect, zip(*pooled_groups, strict=True)))
        features = [self.evolution(pooled.nodes, pooled.attention, pooled.is_real), query]
        if self.config.readout:
            features += [pooled.summary, pooled.summary * query]
        return self.head(torch.cat(features, -1)), pooled.penalty

    def _fuse_and_pool(self, x: Tensor, query: Tensor, is_real: Tensor, with_penalty: bool) -> PooledGraph:
        similarity, graph = self._build_graph(x, is_real)
        x, is_real = x[:, :, None], is_real[..., None]
        relevance = self.query_score(x, query) if self.query_score else x.new_zeros(*x.shape[:2], query.shape[2])
        nodes = x.expand(*relevance.shape, -1)
        if self.aggregate:
            # The paper adds the target node's cluster score, which cancels in the softmax. This uses the source node's.
            logits = relevance
            if self.cluster_score:
                logits = logits + self.cluster_score(x, propagate_over_graph(graph / graph.sum(2, keepdim=True), x))
            edges = graph * similarity.exp() if self.config.learn_metric else graph
            weights = logits.clamp(-SCORE_BOUND, SCORE_BOUND).exp()[..., None]
            nodes = F.leaky_relu(
                propagate_over_graph(edges, weights * self.aggregate(x)) / propagate_over_graph(edges, weights) + x, 0.2
            )
        if self.assign:
            assignment = propagate_over_graph(graph, self.assign(nodes)).softmax(3) * is_real[..., None]
            importance = compute_masked_softmax(relevance, is_real)
            attention = torch.einsum("bnck,bnc->bkc", assignment, importance)
            return PooledGraph(
                torch.einsum("bnck,bncd->bkcd", assignment, nodes),
                attention,
                torch.ones_like(attention, dtype=torch.bool),
                (importance[..., None] * nodes).sum(1),
                compute_regularizers(assignment, graph * is_real, is_real) if with_penalty else x.new_zeros(len(x)),
            )
        return self._pool_top_nodes(nodes, query, graph, is_real)

    def _build_graph(self, x: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [B, n, n] similarities and adjacency matrix.

        Edges are the diagonal and the top `edge_share` of each history's entire similarity matrix.
        """
        normalized = F.normalize(x[:, :, None] * self.metric, dim=3).flatten(2)
        similarity = normalized @ normalized.mT / self.config.heads
        masked_similarity = similarity.detach().masked_fill(~(is_real[:, :, None] & is_real[:, None]), -torch.inf)
        edge_counts = (self.config.edge_share * is_real.sum(1, keepdim=True).square().double()).ceil().long()
        threshold = masked_similarity.flatten(1).sort(descending=True).values.gather(1, edge_counts - 1)
        is_edge = (masked_similarity >= threshold[..., None] - TIE_TOLERANCE) | torch.eye(
            x.shape[1], dtype=torch.bool, device=x.device
        )
        return similarity, is_edge.to(similarity.dtype)

    def _pool_top_nodes(self, nodes: Tensor, query: Tensor, graph: Tensor, is_real: Tensor) -> PooledGraph:
        """Keep the highest-scoring nodes in chronological order, as the authors' code does."""
        assert self.step_score
        logits = nodes.new_zeros(nodes.shape[:3])
        if self.cluster_score:
            scale = graph.sum(2).rsqrt()
            normalized_graph = scale[:, :, None] * graph * scale[:, None]
            logits = logits + compute_masked_softmax(
                self.cluster_score(nodes, propagate_over_graph(normalized_graph @ normalized_graph, nodes)), is_real
            )
        if self.query_score:
            logits = logits + compute_masked_softmax(self.query_score(nodes, query), is_real)
        importance = compute_masked_softmax(logits, is_real)
        # Quantise the scores and prefer the later node on ties, so that rounding cannot reorder duplicate nodes.
        positions = torch.arange(nodes.shape[1], device=nodes.device)[:, None]
        sort_keys = ((logits.detach().double() / TIE_TOLERANCE).round() * len(positions) + positions).masked_fill(
            ~is_real, -1
        )
        top_indexes = sort_keys.topk(min(self.config.clusters, len(positions)), dim=1).indices.sort(dim=1).values
        nodes, is_real = (
            nodes.take_along_dim(top_indexes[..., None], 1),
            is_real.expand_as(logits).gather(1, top_indexes),
        )
        summary = (importance.gather(1, top_indexes)[..., None] * nodes).sum(1)
        attention = compute_masked_softmax(self.step_score(nodes, query), is_real)
        padding = (0, 0, 0, self.config.clusters - top_indexes.shape[1])
        return PooledGraph(
            F.pad(nodes, (0, 0, *padding)),
            F.pad(attention, padding),
            F.pad(is_real, padding),
            summary,
            nodes.new_zeros(len(nodes)),
        )


class KeyedScorer(nn.Module):
    """Scores a projection of each node against a query."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.key, self.pair = Linear(dim, dim, bias=False), PairScorer(dim)

    def forward(self, nodes: Tensor, query: Tensor) -> Tensor:
        return self.pair(self.key(nodes), query)


def compute_regularizers(assignment: Tensor, graph: Tensor, is_real: Tensor) -> Tensor:
    """Return the [B] sum of three losses of a [B, n, C, c] `assignment` S, averaged over the candidates.

    The padding rows of S must be zero.
    """
    lengths, cluster_count = is_real.sum(1), assignment.shape[3]
    # Adjacent nodes should share a cluster. This is |Adj - S S^T| without an n x n matrix per candidate.
    overlap = (assignment * propagate_over_graph(graph, assignment)).sum((1, 3))
    gram = torch.einsum("bnck,bncl->bckl", assignment, assignment)
    squared_error = graph.sum((1, 2))[:, None] - 2 * overlap + gram.square().sum((2, 3))
    mapping_loss = squared_error.clamp(min=1e-12).sqrt() / lengths
    # Each node should be assigned to one cluster.
    affiliation_loss = -(assignment * assignment.clamp(min=1e-12).log()).sum((1, 3)) / lengths
    # Clusters should be in chronological order.
    positions, cluster_positions = (
        torch.arange(1, count + 1, dtype=assignment.dtype, device=graph.device)
        for count in (assignment.shape[1], cluster_count)
    )
    centres = torch.einsum("bnck,n->bck", assignment, positions) / assignment.sum(1).clamp(min=1e-12)
    order_loss = (centres / lengths[..., None] - cluster_positions / cluster_count).norm(dim=2)
    return (mapping_loss + affiliation_loss + order_loss).mean(1)
