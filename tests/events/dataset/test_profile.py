import pytest

import chronorec
from support import cli, create_log

MONDAY = 1_704_067_200


def test_inspect_describes_lengths_gaps_calendar_and_uniformity(tmp_path, capsys):
    regular_rows = [("steady", day, MONDAY + day * 86_400) for day in range(5)]
    irregular_rows = [
        ("erratic", item, MONDAY + second) for item, second in [(0, 0), (0, 0), (1, 30), (2, 30 + 40 * 86_400)]
    ]
    chronorec.prepare(create_log(regular_rows + irregular_rows), tmp_path, split="none", timezone="Asia/Tokyo")
    summary = chronorec.inspect(tmp_path)
    # A duplicate event does not count as a repeat.
    assert (summary.history_lengths["min"], summary.history_lengths["max"], summary.repeat_share) == (4, 5, 0)
    shares = {bound: share for bound, share in summary.gap_shares.items() if share}
    assert shares == pytest.approx({"0": 1 / 7, "1 minute": 1 / 7, "1 day": 4 / 7, "1 year": 1 / 7})
    assert (
        summary.tie_share,
        summary.hour_shares[9],
        summary.weekday_shares[0],
        summary.month_shares[1],
    ) == pytest.approx((1 / 7, 1, 4 / 9, 1 / 9))
    assert (summary.uniform_user_share, summary.uniform_event_share) == pytest.approx((0.5, 5 / 9))
    assert summary.gap_spread_days["max"] == pytest.approx(20, abs=0.01)
    assert "1 minute: 14.3%" in cli(capsys, "inspect", tmp_path)[1]
