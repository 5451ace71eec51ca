"""Look up model classes by name."""

from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from chronorec.events.errors import UserError, create_unknown_name_error
from chronorec.models.base import Catalogue, Model, ModelConfig, Ranker, Retriever

DEFAULT_MODEL = "chrono"
MODELS = {
    "chrono": "chronorec.models.retrievers.chrono:Chrono",
    "pimi": "chronorec.models.retrievers.pimi:PIMI",
    "surge": "chronorec.models.rankers.surge:SURGE",
    "tiseqrec": "chronorec.models.retrievers.tiseqrec:TiSeqRec",
    "timelyrec": "chronorec.models.rankers.timelyrec:TimelyRec",
    "ticoserec": "chronorec.models.retrievers.ticoserec:TiCoSeRec",
    "popularity": "chronorec.models.baselines.popularity:Popularity",
    "youtube-dnn": "chronorec.models.retrievers.youtube_dnn:YouTubeDNN",
    "gru4rec": "chronorec.models.retrievers.gru4rec:GRU4Rec",
    "sasrec": "chronorec.models.retrievers.sasrec:SASRec",
    "tisasrec": "chronorec.models.retrievers.tisasrec:TiSASRec",
    "coserec": "chronorec.models.retrievers.ticoserec:CoSeRec",
    "hstu": "chronorec.models.retrievers.hstu:HSTU",
    "mind": "chronorec.models.retrievers.dynamic_routing:MIND",
    "comirec-sa": "chronorec.models.retrievers.comirec_sa:ComiRecSA",
    "comirec-dr": "chronorec.models.retrievers.dynamic_routing:ComiRecDR",
    "din": "chronorec.models.rankers.din:DIN",
    "dien": "chronorec.models.rankers.dien:DIEN",
}


def get_model_class(name: str) -> type[Model]:
    """Return the class of a built-in model, or of a custom model named as `package.module:Class`."""
    if ":" not in name and name not in MODELS:
        raise create_unknown_name_error("model", name, MODELS)
    try:
        model_class = resolve_name(MODELS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"The model '{name}' cannot be imported ({error}). Install its package.") from None
    if not (isinstance(model_class, type) and issubclass(model_class, Retriever | Ranker)):
        raise UserError(
            f"'{name}' is not a model class: it must extend Retriever or Ranker from chronorec.models.base."
        )
    return model_class


def build_model(config: ModelConfig, catalogue: Catalogue) -> Model:
    return get_model_class(config.name)(config, catalogue)


def _validate_model_config(fields: Any) -> Any:
    return get_model_class(fields["name"]).config_class.model_validate(fields) if isinstance(fields, dict) else fields


# A pydantic field type, validated with the `config_class` of the model that its `name` selects.
AnyModelConfig = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_validate_model_config)]
