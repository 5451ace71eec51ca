"""Build the SQL that reads same-schema Parquet files with their partition columns, and INT96 as UTC instants."""

from urllib.parse import unquote

import duckdb
import pyarrow as pa

from chronorec.events.storage.sql import quote_identifier, quote_literal

INT96 = pa.timestamp("s")  # how INT96 appears in a `stored_schema`; Parquet has no other timestamp in seconds


def select_parquet_rows(
    paths: list[str],
    partition_values: dict[str, list[str | None]],
    stored_schema: pa.Schema,
    table_schema: pa.Schema | None,
) -> str:
    """Return a query of the stored columns, followed by the partition columns as text. `paths` are SQL literals."""
    # Some writers of Delta tables store an instant without the flag that marks it as UTC.
    zoned_columns = {field.name for field in table_schema or [] if getattr(field.type, "tz", None)}
    columns = []
    for index, field in enumerate(stored_schema):
        column = _convert_int96(f"c{index}", INT96 if field.name in zoned_columns else field.type)
        columns.append(f"{column} AS {quote_identifier(field.name or f'C{index}')}")
    for name, values in partition_values.items():
        value_literals = ", ".join("NULL" if value is None else quote_literal(value) for value in values)
        columns.append(f"([{value_literals}]::VARCHAR[])[file_index::BIGINT + 1] AS {quote_identifier(name)}")
    # The aliases keep a stored column from shadowing DuckDB's `file_index`.
    aliases = ", ".join(f"c{index}" for index in range(len(stored_schema)))
    scan_sql = f"read_parquet([{', '.join(paths)}], hive_partitioning = false) AS files({aliases})"
    return f"SELECT {', '.join(columns)} FROM {scan_sql}"


def cast_partition_columns(
    db: duckdb.DuckDBPyConnection, paths: list[str], names: list[str], table_schema: pa.Schema | None
) -> dict[str, str]:
    """Return SQL that casts each column to its type in `table_schema`, else to the type inferred from `paths`."""
    if not names:
        return {}
    if table_schema is None:
        relation = db.sql(f"FROM read_parquet([{', '.join(paths)}])")
        types = dict(zip(map(unquote, relation.columns), relation.types, strict=True))
    else:
        relation = db.from_arrow(pa.Table.from_batches([], table_schema))
        types = dict(zip(relation.columns, relation.types, strict=True))
    return {name: f"TRY_CAST({quote_identifier(name)} AS {types.get(name, 'VARCHAR')})" for name in names}


def _convert_int96(expression: str, stored_type: pa.DataType) -> str:
    """Return SQL that converts the INT96 values in `expression` to UTC instants. DuckDB reads them as local times."""
    if stored_type == INT96:
        return f"make_timestamptz(epoch_us({expression}))"
    if str(INT96) not in str(stored_type):
        return expression
    if pa.types.is_struct(stored_type):
        fields = ((quote_identifier(field.name), field.type) for field in stored_type)
        field_expressions = ", ".join(
            f"{name} := {_convert_int96(f'({expression}).{name}', field_type)}" for name, field_type in fields
        )
        return f"CASE WHEN {expression} IS NOT NULL THEN struct_pack({field_expressions}) END"
    if pa.types.is_map(stored_type):
        entries_type = pa.list_(pa.struct([("key", stored_type.key_type), ("value", stored_type.item_type)]))
        return f"map_from_entries({_convert_int96(f'map_entries({expression})', entries_type)})"
    return f"list_transform({expression}, lambda element: {_convert_int96('element', stored_type.value_type)})"
