from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from chronorec.events.dataset.reader import Dataset
from chronorec.events.jagged import DAY, HOUR, Events
from chronorec.events.loader.batch_loader import BatchLoader, WindowSpec, count_windows
from chronorec.events.loader.time_negatives import sample_time_negatives
from support.steps import iterate_batches


@given(st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=12), min_size=1, max_size=4), st.booleans())
def test_samples_cover_exactly_the_idle_hours_between_two_events(tick_lists, is_daily):
    unit = DAY if is_daily else HOUR  # a tick is a third of a unit
    histories = [[1000 * unit + tick * unit // 3 for tick in sorted(history)] for history in tick_lists]
    times = np.concatenate(histories)
    events = Events(np.repeat(np.arange(len(histories))[::-1], list(map(len, histories))), times, times)
    history_starts, uniform_samples = events.offsets[:-1], np.tile(np.arange(40) / 40, (len(histories), 1))
    idle_times, ends, has_idle = sample_time_negatives(
        events, history_starts, times[history_starts], times[events.offsets[1:] - 1], uniform_samples, is_daily
    )
    for row, history in enumerate(histories):
        expected_units = set(range(history[0] // unit, history[-1] // unit)) - {time // unit for time in history}
        assert has_idle[row] == bool(expected_units)
        if expected_units:
            assert set(idle_times[row] // unit) == expected_units and set(idle_times[row] % unit) == {
                history[-1] % unit
            }
            assert (ends[row] - history_starts[row]).tolist() == [
                sum(time < idle_time for time in history) for idle_time in idle_times[row]
            ]


def test_time_negatives_precede_target_and_follow_their_history(shop):
    dataset, window_spec = Dataset(shop), WindowSpec(5, causal=False, time_negatives=True)
    for batch in islice(
        iterate_batches(BatchLoader(dataset, window_spec, count_windows(dataset, window_spec), 64, 0)), 5
    ):
        positive, idle, has_idle = batch.histories, batch.idle, batch.has_idle
        assert has_idle.sum() > 40 and idle.users.equal(positive.users) and idle.lengths.max() <= 5
        assert ((idle.times[idle.asked] < idle.request_times) & (idle.request_times < positive.request_times))[
            has_idle
        ].all()
