"""Parse partition columns from Hive-style `key=value` directories."""

from urllib.parse import unquote

from chronorec.events.storage.paths import StoragePath

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

PartitionValues = dict[str, str | None]


def parse_partition_values(file: StoragePath) -> PartitionValues:
    """Return the partition values of `file`, sorted by key. For a repeated key the outermost is used, as in DuckDB."""
    pairs: dict[str, tuple[str, str]] = {}
    for directory_name in file.absolute().parts[:-1]:
        key, separator, value = directory_name.partition("=")
        if key and separator and "=" not in value:
            pairs.setdefault(key.lower(), (key, value))
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in sorted(pairs.values())}


def omit_stored_columns(values: PartitionValues, stored_names: list[str]) -> PartitionValues:
    """Return `values` without the columns in `stored_names`, which take precedence. Names are case-insensitive."""
    lowercase_names = {name.lower() for name in stored_names}
    return {name: value for name, value in values.items() if name.lower() not in lowercase_names}
