from datetime import date, datetime
from zoneinfo import ZoneInfo

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from chronorec.embeddings.slots import calendar_slots, compute_gaps, compute_local_days
from chronorec.events.jagged import SECOND
from support import create_histories

ZONES = ["UTC", "Asia/Shanghai", "Asia/Kathmandu", "America/New_York", "Australia/Lord_Howe"]


@given(st.lists(st.integers(0, 4_000_000_000), min_size=1), st.sampled_from(ZONES))
@example([0, 1_710_053_999, 1_710_054_000, 1_730_613_599, 1_730_613_600, 1_709_182_800], "America/New_York")
def test_calendar_slots_match_datetime(seconds, zone):
    times = torch.tensor(seconds) * SECOND
    datetimes = [datetime.fromtimestamp(second, ZoneInfo(zone)) for second in seconds]
    expected = [[dt.month - 1, dt.weekday(), dt.day - 1, dt.hour] for dt in datetimes]
    assert torch.stack(calendar_slots(times, zone), 1).tolist() == expected
    assert compute_local_days(times, zone).tolist() == [(dt.date() - date(1970, 1, 1)).days for dt in datetimes]


def test_gaps_are_exact_and_reset_at_history_boundaries():
    histories = create_histories([[(0, 1_700_000_001), (1, 1_700_000_002), (2, 1_700_000_003)], [(0, 5), (1, 5)]])
    assert compute_gaps(histories).tolist() == [0, SECOND, SECOND, 0, 0]
