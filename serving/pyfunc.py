"""Package a bundle as an MLflow pyfunc model, with Chronorec's source code and without pickles."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any

from chronorec.serving.bundle.loader import Bundle
from chronorec.serving.recommender import Recommender

PACKAGE_DIRECTORY = Path(__file__).parents[1]
SERVED_SUBDIRECTORY = "served"  # the subdirectory of the model's data that contains the bundle to serve


def save_model(data_directory: Path, output_directory: Path) -> None:
    import pandas as pd
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    def build_schema(**column_types: str) -> Schema:
        return Schema(
            [ColSpec(column_type, name, required=name != "score") for name, column_type in column_types.items()]
        )

    signature = ModelSignature(
        build_schema(user_id="string", item_id="string", timestamp="long"),
        build_schema(user_id="string", rank="long", item_id="string", score="double"),
        ParamSchema([ParamSpec("top", "integer", 10), ParamSpec("at", "string", "")]),
    )
    pyfunc.save_model(
        str(output_directory),
        loader_module=__name__,
        data_path=str(data_directory),
        code_paths=[str(PACKAGE_DIRECTORY)],
        signature=signature,
        input_example=pd.DataFrame({"user_id": ["1"], "item_id": ["1"], "timestamp": [1_700_000_000]}),
        pip_requirements=_list_requirements(),
    )
    # MLflow copies the code with its installed file modes. The output directory is new, so its mode follows the umask.
    mode = output_directory.stat().st_mode
    for path in output_directory.rglob("*"):
        path.chmod(mode if path.is_dir() else mode & 0o666)


def _list_requirements() -> list[str]:
    """Return Chronorec's requirements, pinned to the installed versions.

    Serving a model needs the full mlflow instead of mlflow-skinny. It bounds pyarrow itself, so that stays unpinned.
    """
    package_names = [
        re.split(r"[^\w-]", line)[0] for line in metadata.requires("chronorec") or [] if "extra ==" not in line
    ]
    pins = {name: f"{name}=={metadata.version(name).partition('+')[0]}" for name in package_names}
    return [pin.replace("mlflow-skinny", "mlflow") for pin in (pins | {"pyarrow": "pyarrow"}).values()]


class _PyfuncModel:
    def __init__(self, recommender: Recommender) -> None:
        self.recommender = recommender

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        params = params or {}
        recommendations = self.recommender.recommend(model_input, int(params.get("top", 10)), params.get("at") or None)
        # JSON has no NaN.
        return recommendations.assign(
            score=recommendations["score"].astype(object).where(recommendations["score"].notna(), None)
        )


def _load_pyfunc(data_path: str) -> _PyfuncModel:
    """Load the model. MLflow looks this function up by name."""
    return _PyfuncModel(Recommender(Bundle(Path(data_path, SERVED_SUBDIRECTORY))))
