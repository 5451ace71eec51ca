import pytest

from chronorec import UserError
from chronorec.models.registry import MODELS
from chronorec.trainer.config import Config, build_config


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"model.dimm": 8}, "Did you mean 'model.dim'"),
        ({"train.batchsize": 8}, "Did you mean 'train.batch_size'"),
        ({"model.interests": 2}, "Unknown chrono setting 'model.interests'"),
        ({"model.dim": "wide"}, "model.dim cannot be 'wide'"),
        ({"model.dropout": "1.5"}, "model.dropout cannot be"),
        ({"model.name": "sasrec", "model.heads": 3}, "must divide model.dim"),
        ({"train.learning_rate": "nan"}, "train.learning_rate cannot be"),
        ({"train.max_steps": "2.5"}, "train.max_steps cannot be"),
        ({"tables.backend": "gpu"}, "'torchrec' or 'local'"),
        ({"model.name": "pimi", "augment.views": "time"}, "needs a causal retriever"),
        ({"model.name": "din", "loss.time_negatives": True}, "uses the request time"),
        ({"model.name": "din", "loss.kind": "full-softmax"}, "is a ranker"),
        ({"loss.kind": "binary", "loss.negatives": 1000}, "at most 256"),
        ({"evaluation.protocol": "sampld"}, "Did you mean 'sampled'"),
        ({"model.name": "sasrek"}, "Did you mean 'sasrec'"),
        ({"model.name": "pathlib:Path"}, "is not a model class"),
        ({"model.name": "nowhere:Model"}, "cannot be imported"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_config(settings=settings)


def test_settings_override_recipe_and_recipe_overrides_defaults(tmp_path):
    (tmp_path / "custom.toml").write_text('seed = 3\n[model]\nname = "pimi"\ndim = 32\ninterests = 2\n')
    cli_settings = {
        "model.dim": "16",
        "train.validate": "false",
        "evaluation.cutoffs": "5,10",
        "train.batch_size": "auto",
    }
    config = build_config(recipe=tmp_path / "custom.toml", settings=cli_settings)
    assert (config.seed, config.model.name, config.model.dim, config.model.interests) == (3, "pimi", 16, 2)
    assert (config.train.validates, config.evaluation.cutoffs, config.train.batch_size) == (
        False,
        [5, 10],
        None,
    )


@pytest.mark.parametrize("model", MODELS)
def test_config_round_trips_through_json(model):
    config = build_config(model)
    assert Config.model_validate_json(config.model_dump_json()) == config
