import re
import shutil
from pathlib import Path

import duckdb

import chronorec
from chronorec.models.registry import MODELS
from chronorec.trainer.config import build_config
from support import cli_json

DOCS = Path(__file__).parents[1] / "docs"


def read_python_example(page):
    return re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(read_python_example("interfaces.md"), namespace := {})
    assert len(namespace["lists"]) == 30 and namespace["champion"].version == "1"


def test_the_documented_vector_database_loads_a_bundle(tmp_path, monkeypatch, shop):
    monkeypatch.chdir(tmp_path)
    chronorec.export(chronorec.train(shop, "run", settings={"train.max_steps": 1}).run, "bundle", shards=2)
    statements = re.search(r"```sql\n(.*?)```", (DOCS / "serving.md").read_text(), re.DOTALL)[1]
    assert len(set(duckdb.connect().execute(statements).fetchall())) == 10


def test_the_example_model_trains_with_the_documented_command(tmp_path, monkeypatch, capsys, shop_log):
    (tmp_path / "my_models.py").write_text(read_python_example("own-models.md"))
    shutil.copy(shop_log, tmp_path / "shop.csv")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    command = re.search(r"^chronorec (run .*)", (DOCS / "own-models.md").read_text(), re.MULTILINE)[1]
    result = cli_json(capsys, *command.split())
    assert result["metrics"]["ndcg@10"] > result["baseline"]["ndcg@10"]
    assert len(cli_json(capsys, "recommend", "out/bundle", "--history", "shop.csv")["recommendations"]) == 4000


def test_documented_result_tables_match_results_jsonl(monkeypatch):
    monkeypatch.syspath_prepend(DOCS.parent / "benchmarks")
    import studies
    import tables

    page, results = (DOCS / "results.md").read_text(), tables.read_results()
    assert list(results) == list(studies.list_experiments()) and page == tables.insert_tables(page, results)
    assert all(f"<!-- {name} -->" in page for name in studies.STUDIES)


def test_every_setting_is_documented():
    pages = "".join(page.read_text() for page in DOCS.glob("*.md"))
    keys = {key for model in MODELS for key in build_config(model).flatten_settings()} - {"model.name"}
    assert [key for key in sorted(keys) if f"`{key}`" not in pages] == []
