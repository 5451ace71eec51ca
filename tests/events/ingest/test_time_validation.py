"""Every entry point applies the same timestamp validation."""

import pytest

import chronorec
from chronorec import UserError
from support import SMALL_SETTINGS, create_log, snapshot

START_TIME, YEAR_2100, YEAR = 1_700_000_000, 4_102_444_800, 365 * 86_400
VALID_TIMES = [START_TIME + 60 * n for n in range(100)]


def create_timed_log(times):
    return create_log([(f"u{n % 5}", f"i{n % 7}", str(time)) for n, time in enumerate(times)])


@pytest.fixture(scope="module")
def recommender(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("times")
    return chronorec.load(
        chronorec.run(
            create_timed_log(VALID_TIMES), output_directory, settings=SMALL_SETTINGS | {"train.max_steps": 1}
        ).exported.bundle
    )


@pytest.mark.parametrize(
    ("times", "message_pattern"),
    [
        ([*(1000 * time for time in VALID_TIMES), *VALID_TIMES[:5]], "1970s"),
        ([*(10**6 * time for time in VALID_TIMES), *(1000 * time for time in VALID_TIMES[:40])], "1970s"),
        ([*VALID_TIMES, *(1000 * time for time in VALID_TIMES[:5])], "cannot be read"),
        ([*VALID_TIMES, 45_376, 45_377], "1970s"),
        ([45_376.5, 45_377.5], "--time-format"),
        ([*VALID_TIMES, *[YEAR_2100] * 18], "15% of the events are in the future"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_prepare_append_and_recommend_reject_same_times(tmp_path, recommender, times, message_pattern):
    with pytest.raises(UserError, match=message_pattern):
        chronorec.prepare(create_timed_log(times), tmp_path / "first")
    snapshot_before_append = snapshot(chronorec.prepare(create_timed_log(VALID_TIMES), tmp_path / "grown").dataset)
    with pytest.raises(UserError, match=message_pattern):
        chronorec.prepare(create_timed_log(times), tmp_path / "grown", append=True)
    assert snapshot(tmp_path / "grown") == snapshot_before_append
    with pytest.raises(UserError, match=message_pattern):
        recommender.recommend(create_timed_log(times))


@pytest.mark.parametrize(
    ("initial_times", "appended_times", "message_pattern"),
    [
        (VALID_TIMES, [YEAR_2100] * 50, "100% of the events are in the future"),
        (VALID_TIMES, [START_TIME + 10**5, START_TIME + 2 * YEAR], "days after all earlier ones"),
        (VALID_TIMES, range(1, 50), "1970s"),
        (range(100), VALID_TIMES, "days after all earlier ones"),
    ],
    ids=["future", "large gap", "counter after dates", "dates after counter"],
)
def test_append_outside_dataset_time_range_is_rejected(tmp_path, initial_times, appended_times, message_pattern):
    chronorec.prepare(create_timed_log(initial_times), tmp_path)
    with pytest.raises(UserError, match=message_pattern):
        chronorec.prepare(create_timed_log(appended_times), tmp_path, append=True)


@pytest.mark.parametrize(
    ("initial_times", "appended_times"),
    [
        (VALID_TIMES, [START_TIME + n * YEAR // 2 for n in range(1, 5)]),
        (VALID_TIMES, [START_TIME - 20 * YEAR]),
        (range(100), range(100, 200)),
        ([YEAR_2100 + n for n in range(100)], [YEAR_2100 + 10**5]),
    ],
    ids=["small gaps", "backfill", "counter", "future-dated"],
)
def test_plausible_appends_store_all_events(tmp_path, initial_times, appended_times):
    chronorec.prepare(create_timed_log(initial_times), tmp_path)
    assert chronorec.prepare(create_timed_log(appended_times), tmp_path, append=True).events == len(
        initial_times
    ) + len(appended_times)


def test_time_outliers_are_dropped_without_changing_fingerprint(tmp_path):
    reference = chronorec.prepare(create_timed_log(VALID_TIMES), tmp_path / "clean")
    with_outliers = chronorec.prepare(create_timed_log([*VALID_TIMES, 0, 0, YEAR_2100]), tmp_path / "dirty")
    assert (with_outliers.fingerprint, with_outliers.dropped) == (reference.fingerprint, {"impossible time": 3})


def test_request_time_is_validated(recommender):
    with pytest.raises(UserError, match="--at is '2024'"):
        recommender.recommend(create_timed_log(VALID_TIMES), at=2024)
