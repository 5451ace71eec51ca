from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chronorec.embeddings.distributed import tensor_shards
from chronorec.embeddings.distributed.tensor_shards import ShardReader, TensorShard, create_snapshot, write_snapshot

ROW_COUNT, DIM = 11, 8
layouts = st.tuples(st.sets(st.integers(1, ROW_COUNT - 1), max_size=3), st.sets(st.integers(1, DIM - 1), max_size=2))


def iterate_rank_states(table, layout):
    """Yield each rank's state: a tile of `table`, and the mean square of each of the tile's rows."""
    row_bounds, column_bounds = layout
    for top, bottom in pairwise([0, *sorted(row_bounds), ROW_COUNT]):
        for left, right in pairwise([0, *sorted(column_bounds), DIM]):
            tile = table[top:bottom, left:right].clone()
            yield {
                "table": [TensorShard(tile, top, (left, right))],
                "sums": [TensorShard(tile.square().mean(1), top, (left, right))],
            }


@given(layouts, layouts, st.sampled_from([16, 2**20]))
def test_shards_saved_under_one_layout_load_under_any_other(tmp_path_factory, write_layout, read_layout, file_bytes):
    directory, table = (
        tmp_path_factory.mktemp("shards"),
        torch.arange(ROW_COUNT * DIM, dtype=torch.float32).view(ROW_COUNT, DIM),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_shards, "MAX_FILE_BYTES", file_bytes)
        files_by_rank = [
            write_snapshot(create_snapshot(state, rank), directory, rank)
            for rank, state in enumerate(iterate_rank_states(table, write_layout))
        ]
    reader = ShardReader(directory, [file for rank_files in files_by_rank for file in rank_files])
    for state, expected in zip(
        iterate_rank_states(-torch.ones_like(table), read_layout), iterate_rank_states(table, read_layout), strict=True
    ):
        reader.load_into(state)
        assert torch.equal(state["table"][0].values, expected["table"][0].values)
        if read_layout[1] <= write_layout[1]:  # merged sums are exact; split sums take the mean
            torch.testing.assert_close(state["sums"][0].values, expected["sums"][0].values)
    assert torch.equal(reader.read_rows("table", torch.tensor([0, 4, 10]), DIM), table[[0, 4, 10]])


def test_snapshot_is_isolated_from_later_updates_and_saves_replicas_once():
    state = {"bias": [TensorShard(values := torch.ones(3), replicated=True)]}
    [(_, snapshot_values)] = create_snapshot(state, rank=0)
    values += 1
    assert snapshot_values.tolist() == [1, 1, 1] and create_snapshot(state, rank=1) == []
