"""report.html, rendered by a headless browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from helpers import create_callback_options, read_predictions, read_results, run_fit, run_mien

from mien.data import synthetic

INJECTED_CLASS_NAME = "=<img src=x onerror=alert(1)>&amp;"
# The report's Content Security Policy blocks scripts, so a parent page inspects its DOM.
# Matplotlib's <use> elements refer to shapes in the same document, which loads nothing.
PROBE_TEMPLATE = """<iframe style="width: {width}px; height: 900px" srcdoc="{page}"></iframe>
<pre></pre>
<script>onload = () => {{
  const page = frames[0].document,
    selectAll = (selector) => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    text: page.body.innerText,
    image_widths: selectAll("img").map((image) => image.naturalWidth),
    charts: selectAll("svg").map((svg) => [svg.ariaLabel, svg.getBoundingClientRect().width]),
    rollback_count: selectAll("svg g#rollback").length,
    confusion: selectAll(".confusion tr").map((tr) => [...tr.cells].map((td) => td.innerText)),
    group_row_count: selectAll(".by-group tr").length,
    active_content: selectAll(
      "script, link, [onerror], [*|href]:not(use[*|href^='#']), [src]:not([src^='data:'])"
    ).map((element) => element.outerHTML),
  }});
}}</script>"""


@pytest.fixture
def inspect_report(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")

    def inspect_dom(report, width):
        probe = tmp_path / "probe.html"
        page = html.escape(report.read_text("utf-8"))
        probe.write_text(
            '<meta charset="utf-8">' + PROBE_TEMPLATE.format(width=width, page=page), "utf-8"
        )
        flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium's sandbox refuses root
        dom = subprocess.run(
            [browser, *flags, "--dump-dom", probe.as_uri()],
            capture_output=True, text=True, timeout=120, check=True,
        ).stdout  # fmt: skip
        return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))

    return inspect_dom


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    data = synthetic.write_class_directories(directory / "faces", manifest=False)
    (data / "sadness").rename(data / INJECTED_CLASS_NAME)
    options = ("--data.dataset", "folder", "--data.group_pattern", r"/(p\d+)_")
    options += ("--model.lr", 1e-5, "--trainer.max_epochs", 3)
    options += create_callback_options("CorruptHead", epochs=[1], factor="-500")
    run = run_fit(data, directory / "run", *options, config="demo/cnn_sift")
    run_mien("test", "--ckpt_path", run)
    shutil.rmtree(data)
    return run


@pytest.mark.parametrize("width", [1280, 360])
def test_run_report_is_complete_and_fits_viewport(run, inspect_report, width):
    page, scores = inspect_report(run / "report.html", width), read_results(run)["test"]
    assert page["overflow"] == 0 and page["active_content"] == []
    low, high = scores["intervals"]["accuracy"]
    for expected_text in (
        f"{low:.1%} to {high:.1%}",
        "default protocol",
        "SIFT keypoints",
        INJECTED_CLASS_NAME,
    ):
        assert expected_text in page["text"]
    assert [list(map(int, row[1:4])) for row in page["confusion"][1:4]] == scores["confusion"]
    titles = [title.split(":")[0].split(" against")[0] for title, _ in page["charts"]]
    assert set(titles) == {"ROC", "Reliability", "Loss", "Accuracy", "Learning rate"}
    assert all(300 < chart_width < 600 for _, chart_width in page["charts"])
    rows = [row for split in ("val", "test") for row in read_predictions(run, split)[0]]
    error_count = sum(row["label"] != row["predicted"] for row in rows)
    assert len(page["image_widths"]) == error_count + 1 > 1 and min(page["image_widths"]) > 0
    assert page["rollback_count"] == 3
    assert page["group_row_count"] == len({row["group"] for row in rows}) + 2


def test_study_report_is_reproducible_and_fits_mobile_viewport(fer, tmp_path, inspect_report):
    study, output = tmp_path / "study.yaml", tmp_path / "out"
    study.write_text("base: demo/cnn\nvariants: {a: }\nsweeps: {b: {model.dropout.0: [0, 0.5]}}")
    run_mien("study", study, "--data.root", fer, "--run_dir", output, "--trainer.max_epochs", 1)
    expected = (output / "report.html").read_bytes()
    (output / "report.html").unlink()
    run_mien("report", output)
    assert (output / "report.html").read_bytes() == expected
    page = inspect_report(output / "report.html", 360)
    assert page["overflow"] == 0 and page["active_content"] == []
    assert read_results(output)["tables"][0]["comparisons"][0]["verdict"] in page["text"]
    assert page["charts"][0][0] == "Accuracy against model.dropout.0"


def test_run_report_is_reproducible_without_dataset(run):
    expected = (run / "report.html").read_bytes()
    (run / "report.html").unlink()
    run_mien("report", run)
    assert (run / "report.html").read_bytes() == expected
