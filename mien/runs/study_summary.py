"""The tables and the report of a study."""

from typing import Any

from mien.io.files import write_text
from mien.runs.directory import RunDirectory
from mien.runs.report import write_page
from mien.runs.results import RunSummary
from mien.runs.tables import format_comparisons_csv, format_markdown


def format_study(results: dict[str, Any]) -> str:
    """Return a study's main table and its sweeps as Markdown.

    Args:
        results: The content of the study's results.json.

    Returns:
        The Markdown text.
    """
    sweeps = [
        f"Sweep {name}, best first. {format_markdown(table, 'setting')}"
        for name, table in results["sweeps"].items()
    ]
    return "\n".join([format_markdown(results["tables"][0]), *sweeps])


def write_study_summary(directory: RunDirectory, results: dict[str, Any]) -> None:
    """Write table.md, table.csv and report.html into `directory`, from a study's `results`.

    Args:
        directory: The study's directory.
        results: The content of its results.json.
    """
    sweeps = [
        table | {"runs": [row | {"name": f"{name}/{row['name']}"} for row in table["runs"]]}
        for name, table in results["sweeps"].items()
    ]
    path = directory.path
    write_text(path / "table.md", format_study(results))
    write_text(path / "table.csv", format_comparisons_csv([*results["tables"], *sweeps]))
    first_seeds = {name: path / seeds[0] for name, seeds in results["folders"].items()}
    runs = {name: RunSummary.read(RunDirectory(seed)) for name, seed in first_seeds.items()}
    write_page(directory.report, "study.html", title=path.resolve().name, study=results, runs=runs)
