"""Write docs/options.md from the argument parsers: `python scripts/generate_options.py`."""

import argparse
import io
import json
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path

from mien.cli.console import ArgumentParser
from mien.cli.main import COMMANDS
from mien.datamodules import DATAMODULES
from mien.lightning_modules import MODULES
from mien.training.config_parser import ConfigParser
from mien.training.trainers import configure_process

OUTPUT_PATH = Path(__file__).parents[1] / "docs/options.md"
_INTRODUCTION = """# Options

Generated from the parsers by `python scripts/generate_options.py`. A setting goes into a config,
after `--` on the command line, or into `overrides` in Python. The defaults are the classes' own,
which a config such as `fast/quick` changes. `trainer.*` are Lightning's Trainer arguments."""
_DATAMODULES_BY_MODALITY = {"clips": "pig_clips", "boxes": "face_boxes"}


def list_rows(parser: argparse.ArgumentParser, *prefixes: str) -> Iterator[str]:
    """Yield a table row for each option of `parser` whose destination has one of `prefixes`."""
    for action in parser._actions:
        name = " ".join([*action.option_strings[-1:], str(action.metavar or "")]).strip()
        is_setting = not isinstance(parser, ArgumentParser)
        is_help = action.dest.endswith("help") or action.dest == "data.warp"
        if action.dest.startswith(prefixes) and not is_help:
            cells = [
                f"`{action.dest if is_setting else name or action.dest}`",
                (action.help or "").replace("<", r"\<"),
            ]
            cells += [f"`{json.dumps(action.default)}`"] if is_setting else []
            yield f"| {' | '.join(' '.join(cell.split()) for cell in cells)} |"


def format_sections(
    header: str, shared_title: str, tables: dict[str, list[str]], min_count: int
) -> Iterator[str]:
    """Yield `tables` by title, after a table of the rows that `min_count` or more of them have."""
    rows = [row for table in tables.values() for row in table]
    shared = [row for row in dict.fromkeys(rows) if rows.count(row) >= min_count]
    shared = [row for row in shared if "`data.grey`" not in row]  # its default varies
    for title, table in (
        {shared_title: shared} | {k: [r for r in v if r not in shared] for k, v in tables.items()}
    ).items():
        if table:
            yield "\n".join(
                [f"### {title}\n", header, "| --- " * (header.count("|") - 1) + "|", *table]
            )


def generate_page() -> str:
    """Return the content of docs/options.md."""
    commands, modules, datamodules = {}, {}, {}
    for name, run_command in COMMANDS.items():
        with redirect_stdout(io.StringIO()), suppress(SystemExit):
            run_command(parser := ArgumentParser(name, None), ["--help"])
        commands[f"`mien {name}`"] = list(list_rows(parser, ""))
    for name, module in MODULES.items():
        datamodule = _DATAMODULES_BY_MODALITY.get(str(module.modality), "expression")
        settings = ConfigParser({"module": name, "datamodule": datamodule}, name).parser
        prefixes = ("model.", "seed_everything", "init_from", "optimizer", "lr_scheduler")
        modules[f"`module: {name}`"] = list(list_rows(settings, *prefixes))
    for name in DATAMODULES:
        settings = ConfigParser({"datamodule": name}, name).parser
        datamodules[f"`datamodule: {name}`"] = list(list_rows(settings, "data."))
    header = "| Setting | Meaning | Default |"
    sections = [
        *(_INTRODUCTION, "## Commands"),
        *format_sections(
            "| Option | Meaning |", "Commands that take a config or load a model", commands, 5
        ),
        "## Model settings",
        *format_sections(header, "All modules (detectors have no loss settings)", modules, 12),
        "## Data settings",
        *format_sections(
            header, "All DataModules (`face_boxes` has no `dataset` or `detector`)", datamodules, 4
        ),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    with configure_process():
        OUTPUT_PATH.write_text(generate_page())
