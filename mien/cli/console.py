"""What the commands' arguments and output have in common."""

import argparse
import re
from typing import Any, NoReturn

from mien.errors import MienError

_SETTINGS_HELP = (
    "Any setting of the config can be overridden, as in --data.root DIR, --trainer.max_epochs 3 "
    "or --trainer.devices 4. Add --help after --config to see them all."
)


class ArgumentParser(argparse.ArgumentParser):
    """The parser of one command. It reports errors in one line, and accepts no abbreviations."""

    def __init__(self, command: str, description: str | None) -> None:
        options: Any = {"allow_abbrev": False, "conflict_handler": "resolve"}
        super().__init__(f"mien {command}", description=description, **options)

    def error(self, message: str) -> NoReturn:
        raise MienError(re.sub(r"\S+://\S+", "URL", message))  # which may hold a password

    def add_flag(self, name: str, help_text: str) -> None:
        """Add an option that takes no value.

        Args:
            name: The option, with its dashes.
            help_text: Its line in --help.
        """
        self.add_argument(name, action="store_true", help=help_text)

    def add_import_option(self) -> None:
        """Add --allow_import, which imports its value as soon as it is parsed."""
        text = "import this module or class of yours, and let the run's config name it"
        options: Any = {"action": "append", "default": [], "type": _import_path}
        self.add_argument("--allow_import", metavar="PATH", help=text, **options)

    def parse_with_settings(self, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """Parse the arguments of a command that takes --config.

        Args:
            arguments: The command line after the command's name.

        Returns:
            The command's own options, and the arguments that override the config's settings.
        """
        self.epilog = _SETTINGS_HELP
        self.add_argument("-h", "--help", action="store_true", help="show this text")
        text = "a YAML file, or a name like cnn_sift/c2; later ones take precedence"
        self.add_argument("-c", "--config", action="append", default=[], help=text)
        self.add_import_option()
        options, overrides = self.parse_known_args(arguments)
        if options.help:
            self.print_help()
            if not options.config:
                self.exit()
            overrides = ["--help"]  # the config determines which settings there are
        return options, overrides


def _import_path(path: str) -> str:
    from mien.training.imports import import_user_code

    import_user_code(path)
    return path


def print_results(results: dict[str, Any], *splits: str) -> None:
    """Print the metrics of `splits` from what the Python API returned; nothing on other ranks.

    Args:
        results: The content of results.json, and the path under `run_directory`.
        *splits: The splits to print, if they were evaluated.
    """
    from mien.runs import tables
    from mien.tasks import TASKS

    for split in filter(results.__contains__, splits):
        task, scores = TASKS[results["task"]], results[split]
        conditions = f"n={scores['n']}; {tables.format_conditions(results, split)}"
        print(f"{split}: {tables.format_scores(scores, task.metrics)} ({conditions})")
        parts = *scores.get("by_source", {}).items(), *tables.list_target_scores(scores)
        for name, part in parts:
            metrics = task.metrics | task.detail_metrics
            print(f"  {name}: {tables.format_scores(part, metrics)} (n={part['n']})")
        if baseline := scores.get("baseline"):
            text = tables.format_scores(baseline, task.metrics)
            print(f"  baseline ({task.baseline_name}): {text}")
        for line in tables.format_agreement(scores.get("raters", {})):
            print(f"  {line}")
    if results:
        print(f"run directory: {results['run_directory']}")
