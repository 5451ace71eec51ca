import pytest
import torch

from chronorec.embeddings.backends.factory import build_tables
from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.embeddings.distributed.tensor_shards import TensorShard
from chronorec.embeddings.tables import Table, TablesConfig, initialize_shard


@pytest.fixture(params=["local", "torchrec"])
def tables(request):
    config = TablesConfig(backend=request.param, learning_rate=0.5)
    instance = build_tables({"item": Table(10), "slot": Table(3, whole=True)}, 4, config, 0, DistributedContext())
    assert instance.backend == request.param
    return instance


def read_all_rows(tables):
    with torch.no_grad():
        return tables.lookup_rows([("item", torch.arange(10))])("item", torch.arange(10))


@pytest.mark.parametrize("row", [10, -1])
def test_out_of_range_row_raises_index_error(tables, row):
    with pytest.raises(IndexError, match="10 rows of 'item'"):
        tables.lookup_rows([("item", torch.tensor([0, row]))])


def test_reading_unrequested_row_raises(tables):
    with pytest.raises(RuntimeError, match="did not request"):
        tables.lookup_rows([("item", torch.tensor([2, 5]))])("item", torch.tensor([3]))


def test_update_is_row_wise_adagrad_on_summed_gradient(tables):
    initial_rows, ids = read_all_rows(tables), torch.tensor([7, 0, 7])
    gradient = torch.tensor([1.0, 2.0, 2.0, 4.0])  # its root mean square is 2.5
    for _ in range(2):
        (tables.lookup_rows([("item", ids)])("item", ids) * gradient).sum().backward()
    expected = initial_rows.clone()
    expected[[0, 7]] -= 0.5 * gradient / 2.5 * (1 + 0.5**0.5)
    torch.testing.assert_close(read_all_rows(tables), expected)


def test_row_initialization_depends_only_on_seed_table_and_id():
    def initialize_rows(first_row, row_count, name="item", seed=0):
        initialize_shard(
            TensorShard(weights := torch.empty(row_count, 4), first_row), name, Table(first_row + row_count), 4, seed
        )
        return weights

    full_table = initialize_rows(0, 9000)
    assert torch.equal(initialize_rows(4000, 300), full_table[4000:4300]) and torch.equal(
        initialize_rows(0, 5), full_table[:5]
    )
    assert not torch.equal(initialize_rows(0, 5, seed=1), full_table[:5]) and not torch.equal(
        initialize_rows(0, 5, "user"), full_table[:5]
    )
    assert full_table.std() == pytest.approx(0.02, rel=0.05)
