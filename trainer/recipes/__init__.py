"""Recipes: TOML files of settings. The files in this package are the built-in recipes."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from chronorec.events.errors import UserError, create_unknown_name_error
from chronorec.events.storage.records import Record

BUILT_IN_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

Settings = Mapping[str, Any]  # dotted keys, nested tables, or both


class PrepareOptions(Record):
    """The `[prepare]` table: defaults for the `run` command."""

    split: str | None = None
    min_events: int | None = None
    validation: float | str | None = None
    test: float | str | None = None


class Recipe(Record):
    description: str = ""
    prepare: PrepareOptions = Field(default_factory=PrepareOptions)
    settings: dict[str, Any]


def read_recipe(recipe: str | Path) -> Recipe:
    path = BUILT_IN_RECIPES.get(str(recipe), Path(recipe))
    if not path.is_file():
        raise (
            UserError(f"The recipe file {path} does not exist.")
            if path.suffix
            else create_unknown_name_error("recipe", path.name, BUILT_IN_RECIPES)
        )
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        metadata = {name: fields.pop(name) for name in ("description", "prepare") if name in fields}
        return Recipe(settings=flatten_settings(fields), **metadata)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"The recipe {path} is not valid UTF-8 TOML: {error}.") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(
            f"In the recipe {path}, {'.'.join(map(str, first_error['loc'][:2]))} is invalid. {first_error['msg']}."
        ) from None


def format_recipe(description: str, settings: Settings) -> str:
    """Serialize `settings` as TOML. Values are encoded as JSON, whose scalars and lists are also valid TOML."""
    fields = {"description": description} | dict(sorted(settings.items()))
    encoded = {key: json.dumps("auto" if value is None else value, ensure_ascii=False) for key, value in fields.items()}
    return "".join(f"{key} = {value}\n" for key, value in encoded.items())


def flatten_settings(settings: Settings, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
