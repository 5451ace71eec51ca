"""Assign row ids to a log's new ids, and partition its events into buckets. The SQL runs on DuckDB and on Spark."""

from pathlib import Path
from typing import NamedTuple

import duckdb

from chronorec.events.dataset.reader import Dataset
from chronorec.events.errors import UserError
from chronorec.events.ingest.sources import format_parquet_scan
from chronorec.events.ingest.sql_engine import SqlEngine
from chronorec.events.storage.sql import fetch_row, quote_literal

MAX_IDS = 2**31 - 1
_EMPTY_VOCABULARY_QUERIES = {
    "users": "SELECT 0::BIGINT AS \"user\", '' AS id WHERE false",
    "items": "SELECT 0::BIGINT AS item, '' AS id, 0::BIGINT AS category, '' AS category_name WHERE false",
}


class Vocabularies(NamedTuple):
    user_count: int
    item_count: int
    category_count: int  # including row 0, which means no category
    digests: list[str]  # of the new users and the new items


def assign_row_ids(
    engine: SqlEngine, staging_directory: Path, parent: Dataset | None, has_labels: bool
) -> Vocabularies:
    """Write the new ids to `users.parquet` and `items.parquet`, and create the views `users` and `items` of all ids.

    Ids are numbered by their earliest timestamp, so that no later event can change an id's row.
    A new item takes its earliest category in the log or, if `has_labels`, in the view `labels`.
    """
    parent_manifest = parent.manifest if parent else None
    user_count, item_count, category_count = (
        (parent_manifest.user_rows, parent_manifest.item_rows, parent_manifest.category_rows)
        if parent_manifest
        else (0, 0, 1)
    )
    for name, empty_query in _EMPTY_VOCABULARY_QUERIES.items():
        if parent:
            files = parent.manifest.user_files if name == "users" else parent.manifest.item_files
            engine.create_file_view(f"known_{name}", [parent.directory / file for file in files])
        else:
            engine.create_view(f"known_{name}", empty_query)

    # One scan of the log collects both the items and their categories.
    engine.write_parquet(
        "SELECT item_id, category, min(time) AS time FROM log GROUP BY item_id, category",
        staging_directory / "scratch/met",
    )
    engine.create_file_view("met_items", sorted((staging_directory / "scratch/met").glob("*.parquet")))

    occurrences_query = "SELECT item_id, category, time, true AS met FROM met_items"
    if has_labels:
        occurrences_query += " UNION ALL SELECT item_id, category, time, false FROM labels"

    def build_new_id_condition(view: str) -> str:
        return f"NOT EXISTS (SELECT 1 FROM {view} WHERE {view}.id = met.id)"

    queries = {
        "users": f"""SELECT {user_count - 1} + row_number() OVER (ORDER BY since, id)::BIGINT AS "user", id
            FROM (SELECT user_id AS id, min(time) AS since FROM log GROUP BY user_id) AS met
            WHERE {build_new_id_condition("known_users")}""",
        "items": f"""WITH fresh AS (
                SELECT id, since, label.category AS name, greatest(label.time, since) AS named FROM (
                    SELECT item_id AS id, min(CASE WHEN met THEN time END) AS since,
                        min(CASE WHEN category IS NOT NULL THEN {{'time': time, 'category': category}} END) AS label
                    FROM ({occurrences_query}) GROUP BY item_id
                ) AS met WHERE since IS NOT NULL AND {build_new_id_condition("known_items")}
            ),
            known_names AS (SELECT DISTINCT category_name AS name, category FROM known_items WHERE category > 0),
            names AS (
                SELECT name, category FROM known_names UNION ALL
                SELECT name, {category_count - 1} + row_number() OVER (ORDER BY min(named), name)::BIGINT FROM fresh
                WHERE name IS NOT NULL AND NOT EXISTS (SELECT 1 FROM known_names WHERE known_names.name = fresh.name)
                GROUP BY name
            )
            SELECT {item_count - 1} + row_number() OVER (ORDER BY since, id)::BIGINT AS item, id,
                coalesce(names.category, 0)::BIGINT AS category, fresh.name AS category_name
            FROM fresh LEFT JOIN names ON fresh.name = names.name""",
    }
    digests = []
    for name, query in queries.items():
        engine.write_parquet(query, staging_directory / "scratch" / name)
        digests.append(
            _sort_into_file(engine.db, staging_directory / "scratch" / name, staging_directory / f"{name}.parquet")
        )
        engine.create_file_view(f"new_{name}", [staging_directory / f"{name}.parquet"])
        engine.create_view(name, f"SELECT * FROM known_{name} UNION ALL SELECT * FROM new_{name}")
    [(user_count,)], [(item_count, category_count)] = map(
        engine.fetch_rows, ["SELECT count(*) FROM users", "SELECT count(*), max(category) + 1 FROM items"]
    )
    if max(user_count, item_count) > MAX_IDS:
        raise UserError(f"The log has {user_count:,} users and {item_count:,} items. The limit is {MAX_IDS:,} of each.")
    return Vocabularies(user_count, item_count, category_count, digests)


def _sort_into_file(db: duckdb.DuckDBPyConnection, input_directory: Path, output_file: Path) -> str:
    """Sort the Parquet files of `input_directory` into `output_file`, and return a digest of the rows."""
    scan = format_parquet_scan(db, list(input_directory.glob("*.parquet")))
    db.execute(f"COPY (FROM {scan} ORDER BY 1) TO {quote_literal(output_file)} (FORMAT parquet)")
    return str(fetch_row(db, f"SELECT bit_xor(md5_number_lower(concat_ws(chr(0), *COLUMNS(*)))) FROM {scan}")[0])


def partition_events(engine: SqlEngine, output_directory: Path, bucket_count: int) -> None:
    engine.write_parquet(
        f"""SELECT users."user"::INTEGER AS "user", items.item::INTEGER AS item, time, position,
            users."user" % {bucket_count} AS bucket
        FROM log JOIN users ON log.user_id = users.id JOIN items ON log.item_id = items.id""",
        output_directory,
        partition="bucket",
    )
