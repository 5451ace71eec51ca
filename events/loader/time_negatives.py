"""Sample times at which a user had no event: the negatives of a model that scores (user, item, time)."""

import numpy as np
import numpy.typing as npt

from chronorec.events.jagged import DAY, HOUR, Events, Ints, Mask, encode_pairs, mark_run_starts


def sample_time_negatives(
    events: Events,
    event_indexes: Ints,
    min_times: Ints,
    max_times: Ints,
    uniform_samples: npt.NDArray[np.float64],
    is_daily: bool,
) -> tuple[Ints, Ints, Mask]:
    """Sample idle hours (without events) of the user of `event_indexes[i]`, strictly between two times.

    Row i is bounded by `min_times[i]` and `max_times[i]`. `uniform_samples[i, :]` in [0, 1) select the hours, and each
    sampled time keeps the minute of `max_times[i]`. If `is_daily`, the unit is a day instead. Return the sampled times,
    the end index of the history before each, and the mask of rows that have an idle hour.
    """
    unit = DAY if is_daily else HOUR
    user_indexes = np.cumsum(mark_run_starts(events.users)) - 1
    keys = encode_pairs(user_indexes, events.times // unit)
    active_keys = keys[mark_run_starts(keys)]
    idle_counts = active_keys - np.arange(len(active_keys))

    def count_idle_before(key: Ints) -> Ints:
        return key - np.searchsorted(active_keys, key)

    first_idle_indexes = count_idle_before(encode_pairs(user_indexes[event_indexes], min_times // unit + 1))
    candidate_counts = (
        count_idle_before(encode_pairs(user_indexes[event_indexes], max_times // unit)) - first_idle_indexes
    )
    idle_indexes = first_idle_indexes[:, None] + (uniform_samples * candidate_counts.clip(0)[:, None]).astype(np.int64)
    idle_keys = idle_indexes + np.searchsorted(idle_counts, idle_indexes, side="right")
    idle_times = (idle_keys & (2**32 - 1)) * unit + (max_times % unit)[:, None]
    return idle_times, np.searchsorted(keys, idle_keys), candidate_counts > 0
