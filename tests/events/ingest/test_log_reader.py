import gzip
from datetime import UTC, datetime
from unittest.mock import Mock

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chronorec
from chronorec import UserError
from chronorec.events.dataset.reader import Dataset
from chronorec.events.ingest import csv_reader
from support import create_log

ROWS = [("ann", "007", 1_700_000_000), ("ann", "7", 1_700_086_400), ("bob", "NA", 1_699_000_020)]
HEADER = "user_id,item_id,timestamp\n"
BODY = "".join(f"{user},{item},{time}\n" for user, item, time in ROWS)


def prepare_text(directory, text, **options):
    (directory / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return chronorec.prepare(directory / "log.csv", directory / "dataset", **options)


def read_times(directory, times, **options):
    body = "".join(f'u,i{index},"{time}"\n' for index, time in enumerate(times))
    return chronorec.inspect(prepare_text(directory, HEADER + body, **options).dataset, "u").times


@pytest.fixture(scope="module")
def reference_fingerprint(tmp_path_factory):
    return prepare_text(tmp_path_factory.mktemp("clean"), HEADER + BODY).fingerprint


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEADER + BODY,
        (HEADER + BODY).replace("\n", "\r\n"),
        HEADER.replace("\n", "\r\n") + BODY,
        *((HEADER + BODY).replace(",", separator) for separator in (";", "\t", "|", ", ", " ", "::")),
        "\n" + HEADER + "\n" + BODY + ",,\n\n",
        "Export of 5 May, all shops\n\n" + (HEADER + BODY).replace(",", ";"),
        "Export,,\n,,\n" + HEADER + BODY,
        "User ID,ITEM_ID,TimeStamp\n" + BODY,
        "user_id:token,item_id:token,timestamp:float\n" + BODY,
        "CustomerID,asin,event_time\n" + BODY,
        (HEADER + BODY).replace("\n", ",\n"),
        HEADER + BODY.replace("\n", "000\n"),
        HEADER + BODY.replace("\n", ".0\n"),
        HEADER + BODY.replace("\nbob", "\n" + HEADER + "bob"),
    ],
)
def test_csv_variants_give_reference_fingerprint(tmp_path, reference_fingerprint, text):
    result = prepare_text(tmp_path, text)
    assert (result.fingerprint, result.rows_read, result.dropped) == (reference_fingerprint, 3, {})


def test_all_source_types_give_same_fingerprint(tmp_path, reference_fingerprint):
    table = create_log(ROWS)
    pq.write_table(table, tmp_path / "it's [a] log.parquet")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress((HEADER + BODY).encode()))
    lines = table.to_pandas().to_json(orient="records", lines=True).replace("\n", "\n\n")
    for name, text in {
        "log.jsonl": lines,
        "log.json.zst": lines,
        "log.tsv.zst": (HEADER + BODY).replace(",", "\t"),
    }.items():
        with pa.output_stream(tmp_path / name) as file:
            file.write(text.encode())
    pq.write_to_dataset(table, tmp_path / "hive", partition_cols=["user_id"])
    timestamp_table = table.set_column(2, "timestamp", table["timestamp"].cast(pa.timestamp("s", "UTC")))
    sources = [
        table,
        timestamp_table,
        table.to_pandas(),
        pl.from_arrow(table),
        *tmp_path.iterdir(),
        str(tmp_path / "*.gz"),
    ]
    assert {chronorec.prepare(log, tmp_path / f"{n}").fingerprint for n, log in enumerate(sources)} == {
        reference_fingerprint
    }


@pytest.mark.parametrize("text", [BODY, HEADER + BODY, "a,b,c\n" + BODY])
def test_positional_columns_need_no_header(tmp_path, reference_fingerprint, text):
    assert prepare_text(tmp_path, text, user=1, item=2, time=3).fingerprint == reference_fingerprint


@pytest.mark.parametrize(
    ("format", "row"),
    [
        ("taobao", "{},{},9,pv,{}\n"),
        ("movielens", "{}::{}::5::{}\n"),
        ("movielens", "{}\t{}\t5\t{}\n"),
        ("amazon", "{},{},5.0,{}\n"),
    ],
)
def test_headerless_public_formats_give_reference_fingerprint(tmp_path, reference_fingerprint, format, row):
    assert (
        prepare_text(tmp_path, "".join(row.format(*event) for event in ROWS), format=format).fingerprint
        == reference_fingerprint
    )


def test_events_are_sorted_at_second_resolution(tmp_path):
    result = prepare_text(tmp_path, HEADER + "u,C,1700000003\nu,A,1700000001\nu,B,1700000002\n")
    events = chronorec.inspect(result.dataset, "u")
    assert (events.items, events.times) == (["A", "B", "C"], [1_700_000_001, 1_700_000_002, 1_700_000_003])


def test_history_is_stably_sorted_across_files(tmp_path):
    (tmp_path / "log").mkdir()
    (tmp_path / "log/part-0.csv").write_text(HEADER + "u,tuesday,2024-01-02\nu,z,2024-01-03\n")
    (tmp_path / "log/part-1.csv").write_text(HEADER + "u,monday,2024-01-01\nu,a,2024-01-03\n")
    (tmp_path / "log/_SUCCESS").touch()
    dataset = chronorec.prepare(tmp_path / "log", tmp_path / "dataset").dataset
    assert chronorec.inspect(dataset, "u").items == ["monday", "tuesday", "z", "a"]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Z"]), min_size=1), max_size=5))
def test_ids_round_trip_unchanged(tmp_path_factory, extra_ids):
    ids = ["007", "7", "0", "-1", str(2**53), str(2**53 + 1), 'a,"b"', "it's", "#1", "两\n行", *extra_ids]
    directory = tmp_path_factory.mktemp("ids")
    pd.DataFrame({"user_id": "'); --", "item_id": ids, "timestamp": range(len(ids))}).to_csv(directory / "log.csv")
    assert chronorec.inspect(chronorec.prepare(directory / "log.csv", directory / "out").dataset, "'); --").items == ids


NOON = int(datetime(2024, 3, 25, 12, tzinfo=UTC).timestamp())


@pytest.mark.parametrize(
    ("time_text", "options", "seconds"),
    [
        (NOON * 10**6, {}, NOON),
        (NOON * 10**9 + 250_000_000, {}, NOON + 0.25),
        (f"{NOON}.5", {}, NOON + 0.5),
        ("2024-03-25T12:00:00.5Z", {}, NOON + 0.5),
        ("2024-03-25 14:00:00+02:00", {"timezone": "Asia/Tokyo"}, NOON),
        ("2024-03-25 08:00", {"timezone": "America/New_York"}, NOON),
        ("2024-03-01 07:00", {"timezone": "America/New_York"}, NOON - 24 * 86_400),
        ("2024/03/25", {}, NOON - 43_200),
        ("20240325", {}, NOON - 43_200),
        ("20240325120000", {}, NOON),
        ("25/03/2024 12:00", {}, NOON),
        ("3/25/24 12:00 PM", {}, NOON),
        ("25.03.2024 12:00:00", {}, NOON),
        ("Mar 25, 2024 12:00", {}, NOON),
        ("25-Mar-24", {}, NOON - 43_200),
        ("01/03/2024 12:00", {"time_format": "%d/%m/%Y"}, NOON - 24 * 86_400),
        ("12h 2024 085", {"time_format": "%Hh %Y %j"}, NOON),
        (45376.5, {"time_format": "excel"}, NOON),
        (1500, {"time_format": "ms"}, 1.5),
    ],
)
def test_time_formats_are_parsed(tmp_path, time_text, options, seconds):
    assert read_times(tmp_path, [time_text], **options) == [seconds]


@pytest.mark.parametrize("time_type", [pa.date32(), *(pa.timestamp(unit) for unit in ("s", "ms", "us", "ns"))], ids=str)
def test_naive_temporal_types_use_timezone_option(tmp_path, time_type):
    log = pa.table({"user_id": ["u"], "item_id": ["i"], "timestamp": pa.array([datetime(2024, 3, 25)]).cast(time_type)})
    dataset = chronorec.prepare(log, tmp_path, timezone="Asia/Shanghai").dataset
    assert chronorec.inspect(dataset, "u").times == [NOON - 20 * 3600]


def test_events_are_sorted_at_nanosecond_resolution(tmp_path):
    text = HEADER + "u,late,2024-03-25T12:00:00.000000002Z\nu,early,2024-03-25T12:00:00.000000001Z\n"
    assert chronorec.inspect(prepare_text(tmp_path, text).dataset, "u").items == ["early", "late"]


def test_row_beyond_sample_resolves_day_month_order(tmp_path):
    assert read_times(tmp_path, ["01/03/2024"] * 30_000 + ["25/03/2024"])[0] == NOON - 43_200 - 24 * 86_400


@pytest.mark.parametrize(
    ("text", "options", "message_pattern"),
    [
        ("", {}, "empty"),
        (HEADER, {}, "empty"),
        (BODY, {}, "no user column"),
        ("user_id,thing,timestamp\n" + BODY, {}, "no item column among.*'thing'.*--item"),
        (HEADER + BODY, {"time": "when"}, "no column 'when'"),
        ("user,uid,item_id,timestamp\na,b,c,1\n", {}, "Both 'user'.*'uid'"),
        (HEADER + BODY + "bob,x,yesterday\n", {}, "'timestamp' cannot be read, first.*'yesterday'.*row 4"),
        (HEADER + "u,i,01/02/2024\n", {}, "day or the month first"),
        (HEADER + "u,i,45376.5\n", {}, "--time-format excel"),
        (HEADER + "u,i,1.70E+12\n", {}, "cannot be read"),
        (HEADER + BODY + "bob,soap,5,1700000000\n", {}, "more cells than the header"),
        (HEADER + BODY + 'bob,"soap,1700000000\n' + BODY, {}, "quote"),
        (HEADER + 20_000 * BODY + 'eve,"soap,1700000000\n' + BODY, {}, "quote in the row at line 60,002"),
        (HEADER + 2 * (BODY + 'bob,"soap,1700000000\n' + BODY), {}, "quote"),
        ((HEADER + BODY + "zoë,x,5\n").encode("cp1252"), {}, "UTF-8"),
        ((HEADER + BODY).encode("utf-16"), {}, "UTF-8"),
        (HEADER + BODY, {"where": "price > 3"}, "--where.*price"),
        (HEADER + BODY, {"where": "true; DROP TABLE parsed"}, "--where"),
        (HEADER + BODY, {"where": "user_id = 'eve'"}, "3 not selected"),
        (HEADER + BODY, {"timezone": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        (HEADER + BODY, {"time_format": "dd/mm"}, "--time-format"),
        (HEADER + BODY, {"min_events": 5}, "Lower --min-events"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_invalid_input_reports_cause_and_writes_no_output(tmp_path, text, options, message_pattern):
    with pytest.raises(UserError, match=message_pattern):
        prepare_text(tmp_path, text, **options)
    assert not (tmp_path / "dataset").exists()


def test_dropped_rows_are_counted_by_reason(tmp_path):
    valid_rows = "".join(f"u{row % 9},i{row % 7},{1_600_000_000 + row},4\n" for row in range(3000))
    invalid_rows = [
        ",i,5,4",
        "u,,5,4",
        "u,i,,4",
        "u,i,soon,4",
        "u,i,-5,4",
        "u,i,9000000000,4",
        "u,i,5,4,x",
        "u,i,5,3.5",
    ]
    result = prepare_text(
        tmp_path, "user_id,item_id,timestamp,stars\n" + valid_rows + "\n".join(invalid_rows), where="stars >= 4"
    )
    assert (result.rows_read, result.events) == (3008, 3000)
    assert result.dropped == {
        "malformed row": 1,
        "not selected": 1,
        "no user": 1,
        "no item": 1,
        "no time": 1,
        "unreadable time": 1,
        "impossible time": 2,
    }
    assert result.examples.keys() == result.dropped.keys()
    assert result.examples["unreadable time"].startswith("user 'u', item 'i', time 'soon' (data row 3,004 of ")


@pytest.mark.parametrize(
    "text",
    [
        *(HEADER + BODY + truncated_row for truncated_row in ("bob", "bob,soap", "bob,soap,16990")),
        HEADER + "".join(f"u,i,2024-03-2{day} 10:00:00\n" for day in range(3)) + "u,i,2024-03-25 1",
    ],
)
def test_truncated_last_line_is_counted_as_incomplete(tmp_path, text):
    result = prepare_text(tmp_path, text)
    assert (result.events, result.dropped) == (3, {"incomplete line": 1})


def test_quoted_line_break_in_large_file_is_parsed(tmp_path):
    rows = "u,i,1700000000," + "x" * 200 + "\n"
    text = "user_id,item_id,timestamp,review\n" + 2 * (rows * 100_000 + 'u,i,1700000001,"good\nvery good"\n')
    assert prepare_text(tmp_path, text).events == 200_002


def test_rows_with_header_substrings_are_kept(tmp_path):
    assert prepare_text(tmp_path, "u,i,1\nu1,i1,15\n", user="u", item="i", time="1").events == 1


def test_amazon_2018_format_has_item_column_first(tmp_path):
    result = prepare_text(tmp_path, "0143026860,A1V6B6TNIC10QE,1.0,1424304000\n", format="amazon")
    assert chronorec.inspect(result.dataset, "A1V6B6TNIC10QE").items == ["0143026860"]


def test_json_ids_keep_precision_and_malformed_lines_are_reported(tmp_path):
    lines = [f'{{"reviewerID": "u", "asin": {2**53 + n}, "unixReviewTime": {n}}}' for n in range(2)]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    dataset = chronorec.prepare(tmp_path / "log.jsonl", tmp_path / "out").dataset
    assert chronorec.inspect(dataset, "u").items == [str(2**53), str(2**53 + 1)]
    (tmp_path / "log.jsonl").write_text("\n".join([lines[0], "{oops", lines[1]]))
    with pytest.raises(UserError, match=r"not JSON.*data row 2"):
        chronorec.prepare(tmp_path / "log.jsonl", tmp_path / "other")


def test_mixed_id_types_across_files_are_rejected(tmp_path):
    pq.write_table(create_log([("u", 7, 1)]), tmp_path / "a.parquet")
    pq.write_table(create_log([("u", "007", 2)]), tmp_path / "b.parquet")
    with pytest.raises(UserError, match=r"item ids are text in .*b\.parquet and numbers in .*a\.parquet"):
        chronorec.prepare(str(tmp_path / "*.parquet"), tmp_path / "out")


def test_categories_are_read_from_item_file(tmp_path):
    (tmp_path / "items.csv").write_text('Item ID,title,genres\n7,"Heat, the film",drama\nNA,Up,drama\n8,Unsold,farce\n')
    dataset = Dataset(prepare_text(tmp_path, HEADER + BODY, items=tmp_path / "items.csv").dataset)
    assert dict(zip(dataset.read_item_ids().to_pylist(), dataset.read_item_categories(), strict=True)) == {
        "NA": 1,
        "007": 0,
        "7": 1,
    }
    with pytest.raises(UserError, match="No id in the --items file"):
        chronorec.prepare(create_log([("u", "i", 1)]), tmp_path / "other", items=tmp_path / "items.csv")


@pytest.mark.parametrize(("delimiter", "option"), [("~", "~"), ("<>", "<>"), ("\t", "tab"), ("\x01", "\x01")])
def test_explicit_delimiter_is_reused_on_append(tmp_path, reference_fingerprint, delimiter, option):
    text = (HEADER + BODY).replace(",", delimiter)
    assert prepare_text(tmp_path, text, delimiter=option).fingerprint == reference_fingerprint
    assert prepare_text(tmp_path, text.replace("ann", "eve"), append=True).events_added == 2


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        ("\t", ['"Blue" vol 1', '"Blue" vol 2', '"open'], None),
        (",", ['55" tv', '56" tv', "a\\b"], None),
        (",", ['"55\\" tv"', '"a,\\"b\\""', "c"], ['55" tv', 'a,"b"', "c"]),
        (",", ['"a;b;c;d;e"', '"a\\"', '"""a"" b"'], ["a;b;c;d;e", "a\\", '"a" b']),
        ("\t", ["a,b,c,d", "e,f,g,h", "i,j,k,l"], None),
    ],
)
def test_quotes_and_delimiters_in_ids_are_preserved(tmp_path, delimiter, cells, expected):
    rows = (delimiter.join(["u", cell, str(time)]) + "\n" for time, cell in enumerate(cells))
    result = prepare_text(tmp_path, HEADER.replace(",", delimiter) + "".join(rows))
    assert chronorec.inspect(result.dataset, "u").items == (expected or cells)


def test_text_after_closing_quote_is_rejected_with_line_number(tmp_path):
    with pytest.raises(UserError, match="quote in the row at line 6"):
        prepare_text(tmp_path, HEADER + BODY + '\nbob,"Blue" vol 1,1700000000\n' + BODY)


def test_malformed_row_in_item_file_is_rejected(tmp_path):
    (tmp_path / "items.csv").write_text("item_id,title,genres\n7,Heat, the film,drama\n")
    with pytest.raises(UserError, match=r"begins with '7'.*more cells"):
        prepare_text(tmp_path, HEADER + BODY, items=tmp_path / "items.csv")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("rating = 5", 600),
        ("rating IN (4, 5) AND user_id = '1'", 0),
        ("2 * Rating BETWEEN 7 AND 10", 1200),
        ("rating <> 'n/a' AND rating >= 4", 1200),
        ("rating = 'n/a' OR user_id = 'NA'", 1),
        ("rating IS NOT NULL", 3001),
    ],
)
def test_where_treats_text_in_numeric_column_as_null(tmp_path, where, expected):
    rows = "".join(f"{n % 5 + 1},i,{n},{n % 5 + 1}\n" for n in range(3000))
    text = f"user_id,item_id,timestamp,rating\n{rows}1,i,3000,n/a\n9,i,3001,\n"
    assert prepare_text(tmp_path, text, where=f"({where}) OR user_id = 9").events == expected + 1


def test_where_rejects_decimal_comma(tmp_path):
    with pytest.raises(UserError, match="contains '4,5'"):
        prepare_text(tmp_path, "user_id;item_id;timestamp;rating\nu;i;1;5\nu;i;2;4,5\n", where="rating > 4")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["x", r'"55\""'], ["x", '55"']),
        ([r'"a\",b"', "x"], ['a",b', "x"]),
        (["a\\b", "a\\", r'"a\\b,"', r'"a\\\"b"', '"x\ny\\\\"'], ["a\\b", "a\\", "a\\b,", 'a\\"b', "x\ny\\"]),
    ],
)
def test_spark_backslash_escapes_are_parsed(tmp_path, cells, expected):
    result = prepare_text(tmp_path, HEADER + "".join(f"u,{cell},{time}\n" for time, cell in enumerate(cells)))
    assert (chronorec.inspect(result.dataset, "u").items, result.dropped) == (expected, {})


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("log.csv.zst", HEADER, "u,{0},{0}\n"), ("log.jsonl.zst", "", '{{"user": "u", "item": {0}, "time": {0}}}\n')],
)
def test_truncated_zstd_file_is_rejected(tmp_path, name, header, row):
    compressed = pa.compress((header + "".join(map(row.format, range(50_000)))).encode(), "zstd", asbytes=True)
    (tmp_path / name).write_bytes(compressed[: len(compressed) // 2])
    with pytest.raises(UserError, match="corrupt or truncated"):
        chronorec.prepare(tmp_path / name, tmp_path / "dataset")


def test_backslash_escapes_with_mixed_line_endings_are_rejected(tmp_path):
    with pytest.raises(UserError, match="mixes LF and CRLF"):
        prepare_text(tmp_path, HEADER.replace("\n", "\r\n") + BODY + 'u,"55\\"",1700000000\n')


@pytest.mark.slow
def test_quoting_is_detected_once_despite_sequential_retry(tmp_path, monkeypatch):
    find_quoting = Mock(wraps=csv_reader.find_quoting)
    monkeypatch.setattr(csv_reader, "find_quoting", find_quoting)
    rows = 'u,"55\\"",1700000000,' + "x" * 200 + "\n"
    text = "user_id,item_id,timestamp,review\n" + 2 * (rows * 100_000 + 'u,i\\,1700000001,"good\nvery good"\n')
    result = prepare_text(tmp_path, text)
    assert (result.events, result.items, result.dropped, find_quoting.call_count) == (200_002, 2, {}, 1)
