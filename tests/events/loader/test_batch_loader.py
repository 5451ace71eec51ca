from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec.events.dataset.reader import Dataset
from chronorec.events.loader.batch_loader import BatchLoader, WindowSpec, count_windows
from chronorec.events.prepare import buckets
from support import create_dataset
from support.steps import iterate_batches

HISTORY_LENGTHS = [1, 2, 3, 8, 9, 17, 40, *range(1, 60, 2)]


@pytest.fixture(scope="module")
def indexed_dataset(tmp_path_factory):
    """A dataset in which event n has item n and time n seconds, so that every token identifies its event."""
    users = [user for user, length in enumerate(HISTORY_LENGTHS) for _ in range(length)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "ROW_GROUP_EVENTS", 30)
        return create_dataset(
            [(user, n, n) for n, user in enumerate(users)], tmp_path_factory.mktemp("n"), split="none"
        )


def create_loader(dataset, max_length=8, causal=True, batch_size=16, seed=0):
    window_spec = WindowSpec(max_length, causal)
    return BatchLoader(dataset, window_spec, count_windows(dataset, window_spec), batch_size, seed)


def collect_targets(batches):
    return [target for batch in batches if batch for target in batch.targets.tolist()]


@given(st.integers(1, 12), st.booleans(), st.integers(1, 200), st.integers(0, 2))
def test_every_non_initial_event_is_a_target_once_per_epoch(indexed_dataset, max_length, causal, batch_size, epoch):
    loader = create_loader(indexed_dataset, max_length, causal, batch_size)
    batches = list(islice(iterate_batches(loader, epoch * loader.steps_per_epoch), loader.steps_per_epoch))
    first_events = {sum(HISTORY_LENGTHS[:user]) for user in range(len(HISTORY_LENGTHS))}
    assert Counter(collect_targets(batches)) == Counter(set(range(sum(HISTORY_LENGTHS))) - first_events)
    assert all(len(batch.histories) == batch_size for batch in batches[:-1])
    for batch in batches:
        histories = batch.histories
        assert torch.equal(histories.items[histories.asked] + 1, batch.targets)
        assert torch.equal(histories.request_times, batch.targets * 10**9)
        assert torch.equal(
            histories.items, histories.items[histories.offsets[:-1]][histories.owners] + histories.positions
        )
        assert 1 <= histories.lengths.min() <= histories.lengths.max() <= max_length
        assert not first_events & set(histories.items[histories.positions > 0].tolist())


@given(st.integers(2, 5), st.integers(1, 70), st.integers(0, 30))
def test_global_batch_is_independent_of_world_size(indexed_dataset, world_size, batch_size, step):
    loader = create_loader(indexed_dataset, batch_size=batch_size)
    global_batch = next(islice(iterate_batches(loader), step, None))
    rank_batches = [next(iterate_batches(loader, step, rank, world_size)) for rank in range(world_size)]
    assert collect_targets(rank_batches) == global_batch.targets.tolist()


def test_epochs_and_seeds_shuffle_differently(indexed_dataset):
    loader = create_loader(indexed_dataset)
    iterators = [
        iterate_batches(loader),
        iterate_batches(loader, loader.steps_per_epoch),
        iterate_batches(create_loader(indexed_dataset, seed=1)),
    ]
    assert len({tuple(next(batches).targets.tolist()) for batches in iterators}) == 3


def test_rank_reads_approximately_its_share_of_row_groups(shop_log, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "ROW_GROUP_EVENTS", 60)
    dataset = Dataset(chronorec.prepare(shop_log, tmp_path).dataset)
    monkeypatch.setattr("chronorec.events.loader.batch_loader._MAX_CACHED_EVENTS", 0)
    loader, read_group, read_indexes = create_loader(dataset, batch_size=64), dataset.read_group, []
    monkeypatch.setattr(
        "chronorec.events.loader.batch_loader.map_concurrently", lambda build, steps, *_, **__: map(build, steps)
    )
    monkeypatch.setattr(
        dataset, "read_group", lambda group_index: read_indexes.append(group_index) or read_group(group_index)
    )
    list(islice(iterate_batches(loader, 0, rank=1, world_size=4), loader.steps_per_epoch))
    assert 0 < len(read_indexes) < 0.35 * len(dataset.groups)


def test_history_of_1000_events_yields_999_sasrec_targets(tmp_path):
    dataset = create_dataset([("u", n % 40, n) for n in range(1000)], tmp_path / "data", split="none")
    settings = {"train.max_epochs": 1, "tables.backend": "local"}
    assert chronorec.train(dataset.directory, tmp_path / "run", model="sasrec", settings=settings).targets == 999
