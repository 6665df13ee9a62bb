"""Rendering self-contained HTML pages."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mien.io.files import write_text
from mien.runs import charts, tables
from mien.tasks import TASKS

_ENVIRONMENT = Environment(
    loader=PackageLoader("mien.runs"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters["percent"] = lambda value: "n/a" if value is None else f"{value:.1%}"
_ENVIRONMENT.filters["score"] = lambda value, metric: metric.format_value(value)
_ENVIRONMENT.globals.update(tasks=TASKS, tables=tables, charts=charts)


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    """Render a template with `variables`, which are escaped, into the file at `path`.

    Args:
        path: The HTML file to write.
        template_name: A file name in `templates`.
        **variables: The template's context.
    """
    write_text(path, _ENVIRONMENT.get_template(template_name).render(**variables))
