import torch
from hypothesis import given
from hypothesis import strategies as st

from chronorec.events.dataset.reader import Dataset
from chronorec.events.loader.batch_loader import BatchLoader, WindowSpec, count_windows
from chronorec.events.loader.chunks import StepShapes

CPU = torch.device("cpu")


@given(st.integers(0, 5000), st.integers(0, 5000), st.integers(1, 300), st.floats(0, 1), st.floats(0, 1))
def test_padding_windows_of_valid_length_can_fill_every_capacity(
    window_count, missing_count, max_length, token_ratio, view_ratio
):
    def count_tokens(fill_ratio):
        return window_count + int(fill_ratio * window_count * (max_length - 1))

    unpadded = StepShapes(
        window_count, count_tokens(token_ratio), count_tokens(token_ratio * view_ratio), 2 * count_tokens(view_ratio)
    )
    padded = unpadded.pad_to_capacity(window_count + missing_count, max_length)
    padding_count = padded.window_count - window_count
    assert padding_count >= missing_count
    for capacity, token_count, copy_count in zip(padded[1:], unpadded[1:], (1, 1, 2), strict=True):
        assert copy_count * padding_count <= capacity - token_count <= copy_count * padding_count * max_length


def test_capacity_count_and_padding_overhead_are_bounded():
    capacities = {
        count: StepShapes(256, count, 0, 0).pad_to_capacity(256, 50).token_count for count in range(4096, 8192)
    }
    assert len(set(capacities.values())) <= 9 and all(padded <= 1.13 * count for count, padded in capacities.items())


@given(st.integers(1, 12), st.booleans(), st.integers(1, 70), st.integers(0, 2))
def test_padded_batch_equals_unpadded_batch_followed_by_padding(shop, max_length, causal, batch_size, rank):
    dataset, window_spec = Dataset(shop), WindowSpec(max_length, causal, time_negatives=not causal)
    loader = BatchLoader(dataset, window_spec, count_windows(dataset, window_spec), batch_size, 0)
    chunk = next(loader.load_chunks(loader.steps_per_epoch - 1, rank, 3))
    start, shapes = int(chunk.step_offsets[-2]), chunk.measure_shapes()[-1]
    indexes = shapes.pad_to_capacity(loader.get_rank_batch_size(3), max_length).create_indexes(CPU)
    padded, _ = chunk.windows.assemble_batch(start, shapes.window_count, indexes, max_length)
    for histories in filter(None, (padded.histories, padded.idle)):
        assert histories.is_real.sum() == shapes.window_count and histories.offsets[-1] == len(histories.items)
        assert 1 <= histories.lengths.min() <= histories.lengths.max() <= max_length
        assert (histories.times[histories.asked] <= histories.request_times).all()
    if shapes.window_count:
        unpadded, _ = chunk.windows.assemble_batch(start, shapes.window_count, shapes.create_indexes(CPU))
        assert torch.equal(padded.targets[padded.histories.is_real_request], unpadded.targets)
        for name in ("users", "offsets", "items", "times", "asked", "request_times"):
            expected = getattr(unpadded.histories, name)
            assert torch.equal(getattr(padded.histories, name)[: len(expected)], expected), name
