"""Map the columns of a log to the roles user, item, time and category."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field

from chronorec.events.errors import UserError
from chronorec.events.storage.records import Record

# For each role, groups of normalized column names in descending priority. Names within a group have equal priority.
_CONVENTIONAL_NAMES = {
    "user": [
        ["userid"],
        ["user", "uid", "customerid", "customer", "visitorid", "reviewerid", "clientid", "memberid"],
    ],
    "item": [
        ["itemid"],
        [
            "item",
            "iid",
            "productid",
            "movieid",
            "asin",
            "sku",
            "stockcode",
            "articleid",
            "trackid",
            "videoid",
        ],
    ],
    "category": [["category", "categoryid", "genre", "genres"]],
    "time": [
        ["timestamp"],
        ["time", "ts", "datetime", "eventtime", "eventtimestamp", "unixreviewtime", "createdat"],
        ["date", "eventdate", "invoicedate", "orderdate"],
    ],
}


def _normalize_name(name: str) -> str:
    """Normalize a column name: `User ID`, `userId` and RecBole's `user_id:token` all become `userid`."""
    return re.sub(r":(token|float)$|[\W_]", "", name.strip().lower())


class ReadOptions(Record):
    """Options for reading a log. Unset options are inferred from the log."""

    columns: dict[str, str] = Field(default_factory=dict)  # role -> name, or 1-based position
    format: str | None = None
    where: str | None = None
    time_format: str | None = None
    delimiter: str | None = None


@dataclass(frozen=True)
class ColumnSelection:
    explicit_columns: Mapping[str, str]  # role -> name or 1-based position, as specified by the user
    previous_columns: Mapping[str, str]  # role -> column name in the previous log
    roles: tuple[str, ...] = ("user", "item", "time")
    partition_columns: tuple[str, ...] = ()  # fallback for roles that match no header column

    def find_columns(self, header: Sequence[str]) -> dict[str, int]:
        """Return each role's column index, from `explicit_columns`, else `previous_columns`, else a conventional name.

        A negative index refers to `partition_columns`.
        """
        indexes = {
            role: self._find_role_index(role, header) for role in dict.fromkeys([*self.roles, *self.explicit_columns])
        }
        if max(indexes.values()) < 0:  # otherwise any row would be accepted as a header
            raise _create_missing_column_error(self.roles[0], header, self.explicit_columns.get(self.roles[0]))
        if len({indexes[role] for role in self.roles}) < len(self.roles):
            raise UserError(f"{', '.join(f'--{role}' for role in self.roles)} must name different columns.")
        return indexes

    def _find_role_index(self, role: str, header: Sequence[str]) -> int:
        explicit_column, previous_column = self.explicit_columns.get(role), self.previous_columns.get(role)
        if (index := _find_column_index(role, header, explicit_column, previous_column)) is not None:
            return index
        is_position = explicit_column and explicit_column.isdecimal()
        if (
            is_position
            or (index := _find_column_index(role, self.partition_columns, explicit_column, previous_column)) is None
        ):
            raise _create_missing_column_error(role, header, explicit_column)
        return index - len(self.partition_columns)


def _find_column_index(
    role: str, header: Sequence[str], explicit_column: str | None, previous_column: str | None
) -> int | None:
    if explicit_column in header:
        return header.index(explicit_column)
    if explicit_column and explicit_column.isdecimal() and 1 <= int(explicit_column) <= len(header):
        return int(explicit_column) - 1
    name_groups = [[_normalize_name(explicit_column)]] if explicit_column else _CONVENTIONAL_NAMES[role]
    if previous_column and not explicit_column:
        name_groups = [[_normalize_name(previous_column)], *name_groups]
    for names in name_groups:
        matching_indexes = [index for index, name in enumerate(header) if name and _normalize_name(name) in names]
        if len(matching_indexes) == 1:
            return matching_indexes[0]
        if matching_indexes:
            candidates = " and ".join(f"'{header[index]}' (column {index + 1})" for index in matching_indexes)
            raise UserError(f"Both {candidates} match the {role} column. Choose one with --{role}.")
    return None


def _create_missing_column_error(role: str, header: Sequence[str], explicit_column: str | None) -> UserError:
    problem = f"no column '{explicit_column}'" if explicit_column else f"no {role} column"
    return UserError(
        f"There is {problem} among: {', '.join(repr(name[:40]) for name in header)}. "
        f"Give its name, or its 1-based position, with --{role}."
    )
