import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient

import chronorec
from chronorec import UserError
from support import SMALL_SETTINGS, cli_json, create_log, find_mlflow_run

pytestmark = pytest.mark.xdist_group("report")
SHORT_TRAINING = SMALL_SETTINGS | {"train.max_steps": 40, "train.validate_every": 20, "loss.negatives": 8}
HTML_PAYLOAD = "</title><script>document.title='owned'</script><img src=x>"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run_result(shop_log, tmp_path_factory):
    log = pd.read_csv(shop_log, dtype={"user_id": str, "item_id": str})
    log[["user_id", "item_id"]] += "-private"
    return chronorec.run(log, tmp_path_factory.mktemp("report"), model="comirec-sa", settings=SHORT_TRAINING)


@pytest.fixture(scope="module")
def report_with_markup(run_result, tmp_path_factory):
    """A report on two runs of one model, which are labelled with their paths. One path contains HTML markup."""
    directory = tmp_path_factory.mktemp("markup")
    run = chronorec.train(
        run_result.prepared.dataset, f"{directory}/{HTML_PAYLOAD}", model="comirec-sa", settings=SHORT_TRAINING
    ).run
    second_run = chronorec.train(
        run_result.prepared.dataset, directory / "twin", model="comirec-sa", settings=SHORT_TRAINING
    ).run
    return chronorec.report([run, second_run], directory / "report.html").report


def test_run_path_is_html_escaped(report_with_markup):
    page = ParsedPage(report_with_markup.read_text())
    assert not {"script", "img"} & set(page.tags) and HTML_PAYLOAD in page.text


def test_run_writes_self_contained_report_without_ids(run_result, tmp_path):
    page = ParsedPage(run_result.report.read_text())
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("polyline") == 3 and "timeline" in page.text
    assert "-private" not in run_result.report.read_text() and "2024-" not in page.text.partition("timeline")[2]
    low, high = run_result.evaluated.intervals["ndcg@10"]
    assert (
        f"{run_result.metrics['ndcg@10']:.4f} {low:.4f} to {high:.4f}{run_result.baseline['ndcg@10']:.4f}" in page.text
    )
    artifact_path = MlflowClient().download_artifacts(
        find_mlflow_run(run_result.trained.run).info.run_id, "report.html", tmp_path
    )
    assert Path(artifact_path).read_text() == run_result.report.read_text()


def test_slices_of_each_kind_sum_to_overall_metric(run_result):
    scores = run_result.evaluated
    assert len(scores.slices) == 4 and scores.slices["training events of the target"].keys() >= {"1-9", "10-99"}
    for slices in scores.slices.values():
        assert sum(slice.cases for slice in slices.values()) == scores.cases
        assert sum(s.cases * s.mean for s in slices.values()) / scores.cases == pytest.approx(scores.metrics["ndcg@10"])


def test_cases_are_assigned_to_expected_slices(tmp_path):
    day = 86_400
    times = {"even": [0, day, 2 * day, 3 * day, 3 * day + 60], "bursty": [0, 1, 2, 3, 4, 5, 9 * day, 50 * day]}
    rows = [
        (user, step % 3, 1_700_000_000 + time)
        for user, user_times in times.items()
        for step, time in enumerate(user_times)
    ]
    slices = chronorec.run(create_log(rows), tmp_path, model="popularity", split="leave-one-out").evaluated.slices
    assert list(slices["history length"]) == ["3-5", "6-20"] and list(slices["interval uniformity"]) == [
        "even",
        "bursty",
    ]
    assert list(slices["time since the last event"]) == ["under an hour", "longer"]


def test_report_groups_comparable_runs(run_result, tmp_path, capsys):
    for model in ("sasrec", "timelyrec"):
        chronorec.train(run_result.prepared.dataset, tmp_path / model, model=model, settings=SHORT_TRAINING)
    cli_json(
        capsys,
        "report",
        run_result.trained.run,
        tmp_path / "sasrec",
        tmp_path / "timelyrec",
        "--out",
        tmp_path / "all.html",
    )
    text = ParsedPage((tmp_path / "all.html").read_text()).text
    assert "comirec-sasasrecpopularity" in text and "not all comparable" in text and "timelyrec: its calendar" in text
    (tmp_path / "unrelated.html").write_text("<p>unrelated")
    with pytest.raises(UserError, match="something other than a report"):
        chronorec.report(run_result.trained.run, tmp_path / "unrelated.html")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_renders_run_path_as_text(report_with_markup, tmp_path):
    flags = "--headless --no-sandbox --no-first-run --disable-background-networking --disable-component-update"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", "--dump-dom", report_with_markup.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>owned" not in dom and HTML_PAYLOAD in ParsedPage(dom).text and "<script" not in dom
