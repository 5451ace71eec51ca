"""The `models` and `recipes` commands."""

from inspect import getdoc

from chronorec.events.storage.records import Record
from chronorec.models.base import Ranker
from chronorec.models.registry import MODELS, get_model_class
from chronorec.trainer.recipes import BUILT_IN_RECIPES, read_recipe


class Models(Record):
    models: list[dict[str, str]]


class Recipes(Record):
    recipes: list[dict[str, str]]


def models() -> Models:
    """List the built-in models."""
    model_classes = {name: get_model_class(name) for name in MODELS}
    return Models(
        models=[
            {
                "name": name,
                "kind": "ranker" if issubclass(model_class, Ranker) else "retriever",
                "description": getdoc(model_class) or "",
            }
            for name, model_class in model_classes.items()
        ]
    )


def recipes() -> Recipes:
    """List the built-in recipes."""
    recipes_by_name = {name: read_recipe(name) for name in BUILT_IN_RECIPES}
    return Recipes(
        recipes=[
            {
                "name": name,
                "protocol": recipe.settings.get("evaluation.protocol", "any"),
                "description": recipe.description,
            }
            for name, recipe in recipes_by_name.items()
        ]
    )
