"""Apply `--where` to a source's rows. Types of text columns are inferred from the condition and the values."""

import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb

from chronorec.events.errors import UserError
from chronorec.events.ingest.sources import LogSource
from chronorec.events.storage.sql import fetch_row, get_first_line, quote_identifier, quote_literal

_INVALID_CONDITION_ERRORS = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.DataError)
_NUMERIC_CAST_TEMPLATE = "TRY_CAST({} AS DECIMAL(38, 12))"

Constants = tuple[dict[str, str], ...]  # SQL literals, each with the keys "kind" and "text"


def select_rows(db: duckdb.DuckDBPyConnection, source: LogSource, condition: str | None, is_optional: bool) -> str:
    """Return a query of the source's rows with the Boolean column `selected`.

    If `is_optional`, `condition` is skipped for a source that lacks its columns.
    """
    unfiltered_query = f"SELECT *, true AS selected FROM ({source.query})"
    if not condition:
        return unfiltered_query
    cells = {name.lower(): f"c{index}" for index, name in reversed(list(enumerate(source.header))) if name}
    role_cells, references = {f"c{index}" for index in source.columns.values()}, []
    try:
        statement = quote_literal(f"SELECT ({duckdb.SQLExpression(condition)}\n)")
        tree = json.loads(fetch_row(db, f"SELECT json_serialize_sql({statement})")[0])
        references = list(_find_references(tree))
        if is_optional and not all(_get_name(node) in cells for node, _ in references):
            return unfiltered_query
        aliases = {}
        for node, constants in references:
            if (name := _get_name(node)) in cells:
                is_numeric = source.is_text and _is_numeric_column(db, source, name, cells[name], constants)
                node["column_names"][0] = alias = f"{name} as a number" if is_numeric else name
                aliases[alias] = _NUMERIC_CAST_TEMPLATE.format(cells[name]) if is_numeric else cells[name]
        (query,) = fetch_row(db, f"SELECT json_deserialize_sql({quote_literal(json.dumps(tree))})")
        select_list = ", ".join(["*", *(f"{cell} AS {quote_identifier(alias)}" for alias, cell in aliases.items())])
        predicate = f"coalesce(({query.removeprefix('SELECT ')})::BOOLEAN, false)"
        filtered_query = f"SELECT *, {predicate} AS selected FROM (SELECT {select_list} FROM ({source.query}))"
        db.sql(f"SELECT selected FROM ({filtered_query}) LIMIT 2048").fetchall()
    except _INVALID_CONDITION_ERRORS as error:
        if is_optional and all(cells[_get_name(node)] in role_cells for node, _ in references):
            return unfiltered_query  # the condition filtered on ids or times, which have other types in this source
        raise UserError(
            f'--where "{condition}" is not a valid SQL condition on the columns {", ".join(source.header)}. '
            f"{get_first_line(error)} If it was inherited, override it; --where true selects every row."
        ) from None
    return filtered_query


def _get_name(reference: dict[str, Any]) -> str:
    return reference["column_names"][0].lower()


def _find_references(node: dict[str, Any], constants: Constants = ()) -> Iterator[tuple[dict[str, Any], Constants]]:
    """Yield each column reference under `node`, except in subqueries, with the constant operands of its operator."""
    if node.get("class") == "COLUMN_REF":
        yield node, constants
        return
    values = (value for key, value in node.items() if key != "subquery")
    children = (child for value in values for child in (value if isinstance(value, list) else [value]))
    operands = [child.get("expression", child) for child in children if isinstance(child, dict)]
    is_operator = node.get("class") in ("COMPARISON", "BETWEEN", "OPERATOR") or node.get("is_operator")
    operand_constants = tuple(
        operand["literal"] for operand in operands if is_operator and operand.get("class") == "CONSTANT"
    )
    for operand in operands:
        yield from _find_references(operand, operand_constants)


def _is_numeric_column(
    db: duckdb.DuckDBPyConnection, source: LogSource, name: str, cell: str, constants: Constants
) -> bool:
    """Return whether to cast the text column `name` to a number.

    False if it is compared with non-numeric text. True if it is compared with a number; values such as n/a then
    become NULL. Otherwise, true if all its values are numeric.
    """
    if any(value["kind"] == "STRING" and not re.fullmatch(r"-?\d+\.?\d*", value["text"]) for value in constants):
        return False
    is_non_numeric = f"NOT malformed AND {cell} IS NOT NULL AND TRY_CAST({cell} AS DOUBLE) IS NULL"
    non_numeric_query = f"SELECT {cell} FROM ({source.query}) WHERE {is_non_numeric}"
    if not any(value["kind"] in ("INTEGER", "NUMERIC") for value in constants):
        return not db.sql(f"{non_numeric_query} LIMIT 1").fetchall()
    # Spreadsheet error values, such as #DIV/0!, also become NULL.
    if malformed_numbers := db.sql(f"{non_numeric_query} AND regexp_matches({cell}, '^[^#]*\\d') LIMIT 1").fetchall():
        raise UserError(
            f"--where compares the column '{name}' with a number, but it contains {malformed_numbers[0][0][:40]!r}. "
            "Format its numbers like 1234.5."
        )
    return True
