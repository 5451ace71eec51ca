"""Reference towers in the style of the papers' code: padded to `max_length`, with a tensor per pair of events.

They are the benchmark baselines of the optimised towers. Each uses a model's weights and reproduces its output.
"""

import torch
import torch.nn.functional as F

from chronorec.embeddings.slots import calendar_slots, compute_local_days
from chronorec.models.modules.interval_attention import compute_interval_bins
from chronorec.models.rankers.timelyrec import encode_times


def pad_histories(model, histories):
    """Return the [B, n] items, times and mask of non-padding tokens."""
    positions = torch.arange(model.config.max_length, device=histories.items.device)
    tokens = histories.offsets[:-1, None] + torch.minimum(positions, histories.lengths[:, None] - 1)
    return histories.items[tokens], histories.times[tokens], positions < histories.lengths[:, None]


def split_heads(x, heads):
    return x.unflatten(-1, (heads, -1))


def compute_masked_softmax(scores, mask, dim):
    return scores.masked_fill(~mask, -torch.inf).softmax(dim)


def run_sasrec(model, histories, vectors):
    items, _, is_real = pad_histories(model, histories)
    x = model.dropout(model.config.dim**0.5 * vectors("item", items) + model.positions)
    for block in model.blocks:
        q, k, v = (
            split_heads(part, block.heads).transpose(1, 2)
            for part in block.project(block.attention_norm(x)).chunk(3, 2)
        )
        x = x + block.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + block.feedforward(block.feedforward_norm(x))
    return model.norm(x)[is_real][:, None]


def run_tisasrec(model, histories, vectors):
    config, (items, times, is_real) = model.config, pad_histories(model, histories)
    bins = compute_interval_bins(times, config.intervals, model.catalogue.shortest_gap, config.max_interval)
    pair_keys, pair_values = (
        split_heads(F.embedding(bins, vectors.whole(name)), config.heads) for name in ("interval_key", "interval_value")
    )
    causal_mask = torch.ones_like(bins[0], dtype=torch.bool).tril()

    def compute_attention(attention, queries, x):
        q = split_heads(queries, config.heads) * (config.dim // config.heads) ** -0.5
        k, v = (
            split_heads(y, config.heads)
            for y in (attention.key(x) + model.position_keys, attention.value(x) + model.position_values)
        )
        scores = torch.einsum("bihc,bjhc->bhij", q, k) + torch.einsum("bihc,bijhc->bhij", q, pair_keys)
        weights = attention.dropout(compute_masked_softmax(scores, causal_mask, 3))
        return (
            torch.einsum("bhij,bjhc->bihc", weights, v) + torch.einsum("bhij,bijhc->bihc", weights, pair_values)
        ).flatten(2)

    def compute_gated_preference(preference, x):
        local_output = compute_attention(preference.local.attention, preference.local.query(x), x)
        global_output = compute_attention(preference.overall.attention, preference.overall.query.expand_as(x), x)
        summary = (
            compute_masked_softmax(
                preference.gate.importance(x).mT.expand(-1, len(causal_mask), -1) * config.dim**-0.5, causal_mask, 2
            )
            @ x
        )
        earlier_mask = causal_mask.tril(-1).to(x.dtype)
        branch_weights = preference.gate.mix(
            x * (earlier_mask @ x) / earlier_mask.sum(1, keepdim=True).clamp(min=1) + summary
        ).softmax(2)
        return branch_weights[..., :1] * local_output + branch_weights[..., 1:] * global_output

    x = model.dropout(config.dim**0.5 * vectors("item", items))
    for block in model.blocks:
        branch = block.preference
        x = x + block.dropout(
            compute_gated_preference(branch, x)
            if hasattr(branch, "gate")
            else compute_attention(branch.attention, branch.query(x), x)
        )
        x = x + block.feedforward(block.norm(x))
    return model.norm(x)[is_real][:, None]


def run_pimi(model, histories, vectors):
    config, (items, times, is_real) = model.config, pad_histories(model, histories)
    ages = (histories.lengths[:, None] - 1 - torch.arange(config.max_length, device=items.device)).clamp(min=0)
    inputs, days = vectors("item", items) + model.positions[ages], compute_local_days(times, model.catalogue.timezone)
    intervals = F.embedding(
        (days[:, :, None] - days[:, None]).abs().clamp(max=config.max_days), vectors.whole("interval")
    )
    states = inputs + (
        compute_masked_softmax(model.periodicity.score(intervals), is_real[:, None, :, None], 2) * intervals
    ).sum(2)
    centre = (states * is_real[..., None]).sum(1, keepdim=True) / histories.lengths[:, None, None]

    def compute_attention(layer, queries, nodes, mask):
        """Attend from [B, q, d] `queries` to [B, q, m, d] `nodes`."""
        q, k, v = (split_heads(x, layer.heads) for x in (layer.query(queries), layer.key(nodes), layer.value(nodes)))
        weights = layer.dropout(compute_masked_softmax((q[:, :, None] * k).sum(4) * layer.scale, mask, 2))
        return layer.output((weights[..., None] * v).sum(2).flatten(2)).relu()

    for layer in model.layers:
        nodes = torch.stack([F.pad(states, (0, 0, 1, -1)), centre.expand_as(states), states, inputs], 2)
        states = compute_attention(layer, states, nodes, is_real.new_ones(()))
        if layer.moves_centre:
            centre = compute_attention(
                layer,
                centre,
                torch.cat([centre, states], 1)[:, None],
                F.pad(is_real, (1, 0), value=True)[:, None, :, None],
            )
    return compute_masked_softmax(model.interests(states), is_real[..., None], 1).mT @ vectors("item", items)


def run_surge(model, histories, candidates, vectors):
    """Score each candidate as a separate batch row, with a separate graph."""
    items, _, is_real = (part.repeat_interleave(candidates.shape[1], 0) for part in pad_histories(model, histories))
    x, query = model.item_vectors(items, vectors), model.item_vectors(candidates.flatten(), vectors)
    similarity, graph = model._build_graph(x, is_real)
    relevance = model.query_score(x, query[:, None].expand_as(x))
    logits = relevance + model.cluster_score(x, graph / graph.sum(2, keepdim=True) @ x)
    nodes = F.leaky_relu(
        model.aggregate(compute_masked_softmax(logits[:, None] + similarity, graph > 0, 2) @ x) + x, 0.2
    )
    assignment, importance = (
        model.assign(graph @ nodes).softmax(2) * is_real[..., None],
        compute_masked_softmax(relevance, is_real, 1)[..., None],
    )
    final_state = model.evolution((assignment.mT @ nodes)[:, :, None], assignment.mT @ importance)[:, 0]
    summary = (importance * nodes).sum(1)
    return model.head(torch.cat([final_state, query, summary, summary * query], 1)[:, None]).view(candidates.shape)


def run_timelyrec(model, histories, candidates, vectors):
    """Score each candidate as a separate batch row, personalising every slot of every window before averaging."""
    config, history_indexes = (
        model.config,
        torch.arange(len(histories), device=candidates.device).repeat_interleave(candidates.shape[1]),
    )
    earlier_counts = torch.zeros_like(histories.lengths).index_add(
        0, histories.owners, (histories.times < histories.request_times[histories.owners]).long()
    )
    positions = earlier_counts[:, None] - config.recent + torch.arange(config.recent, device=history_indexes.device)
    tokens, is_real = (
        (histories.offsets[:-1, None] + positions.clamp(min=0))[history_indexes],
        (positions >= 0)[history_indexes],
    )
    times = torch.cat([histories.request_times[history_indexes, None], histories.times[tokens]], 1)
    users = (model.everyone + vectors("user", model._get_user_rows(histories)))[history_indexes]
    slots, periodic = calendar_slots(times, model.catalogue.timezone), 0
    for name, encoder in model.aspects.items():
        table, radius = vectors.whole(name), encoder.windows.shape[1] - 1
        window_slots = (
            getattr(slots, name)[..., None] + torch.arange(-radius, radius + 1, device=history_indexes.device)
        ) % len(table)
        personalised = F.embedding(window_slots, table) * encoder.taste(users)[:, None, None]
        means = torch.stack([personalised[:, :, radius - r : radius + r + 1].mean(2) for r in range(radius + 1)], 2)
        aspect = (((means[:, :, :1] * means).sum(3) * config.dim**-0.5).softmax(2)[..., None] * means).sum(2)
        periodic = periodic + (model.aspect_query(users)[:, None] * aspect).sum(2, keepdim=True).sigmoid() * aspect
    time_encodings = model.alpha * encode_times(times.flatten(), config.dim).view(periodic.shape).to(users.dtype)
    similarity = (1 + F.cosine_similarity(periodic[:, :1], periodic[:, 1:], dim=2)) / 2 * is_real
    recent = vectors("item", histories.items[tokens].where(is_real, candidates.reshape(-1, 1))) + time_encodings[:, 1:]
    context = model.from_context(torch.cat([users, periodic[:, 0], (similarity[..., None] * recent).sum(1)], 1))
    return model.head(context + model.from_item(vectors("item", candidates.flatten()) + time_encodings[:, 0])).view(
        candidates.shape
    )


TOWERS = {
    "sasrec": run_sasrec,
    "tisasrec": run_tisasrec,
    "tiseqrec": run_tisasrec,
    "pimi": run_pimi,
    "surge": run_surge,
    "timelyrec": run_timelyrec,
}


def use_reference_tower(model):
    """Replace the tower of `model` with its padded reference. SURGE's reference has no regularisers."""
    tower = TOWERS[model.config.name]
    if hasattr(model, "queries"):
        model.queries = lambda *arguments: tower(model, *arguments)
    else:
        model.scores = lambda *arguments: tower(model, *arguments)
        model.training_scores = lambda batch, *arguments: (tower(model, batch.histories, *arguments), 0.0)
