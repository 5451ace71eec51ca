import pytest

import chronorec
from chronorec.models.registry import MODELS
from chronorec.trainer.recipes import BUILT_IN_RECIPES, read_recipe
from support import LOCAL_SETTINGS, cli, cli_json


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_built_in_recipe_runs_with_its_protocol_and_split(shop_log, tmp_path, name):
    overrides = {"train.max_steps": 2, "train.batch_size": 16, "augment.warmup_epochs": 0}
    overrides |= {"evaluation.max_events": 60, "evaluation.max_events_in_training": 60}
    result = chronorec.run(shop_log, tmp_path, recipe=name, settings=LOCAL_SETTINGS | overrides)
    recipe = read_recipe(name)
    assert result.evaluated.protocol == result.trained.protocol == recipe.settings.get("evaluation.protocol", "full")
    assert result.evaluated.split == (recipe.prepare.split or "time") and result.trained.loss > 0


def test_models_and_recipes_are_listed(capsys):
    models = cli_json(capsys, "models")["models"]
    assert [model["name"] for model in models] == list(MODELS)
    assert {model["name"] for model in models if model["kind"] == "ranker"} == {"surge", "timelyrec", "din", "dien"}
    assert len({model["description"] for model in models}) == len(models)
    assert [line.split()[0] for line in cli(capsys, "recipes")[1].splitlines()[1:]] == list(BUILT_IN_RECIPES)
