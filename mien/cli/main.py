"""The `mien` command. Each subcommand imports only what it needs, so that it starts quickly."""

import gc
import os
import signal
import sys
from collections.abc import Callable

from mien import __version__
from mien.cli import audit, demo, label, predict, recordings, runs, training
from mien.cli.console import ArgumentParser
from mien.errors import MienError, Terminated, format_error
from mien.io.cache_directory import redirect_library_caches
from mien.runtime.processes import enable_log_messages

_GC_THRESHOLD = 50_000  # allocations

# A function's docstring is its command's summary.
COMMANDS: dict[str, Callable[[ArgumentParser, list[str]], None]] = {
    "audit": audit.run_audit,
    "fit": training.run_fit,
    "validate": training.run_validate,
    "test": training.run_test,
    "crossval": training.run_crossval,
    "study": training.run_study,
    "ensemble": runs.run_ensemble,
    "compare": runs.run_compare,
    "report": runs.run_report,
    "predict": predict.run_predict,
    "export": runs.run_export,
    "frames": recordings.run_frames,
    "prelabel": recordings.run_prelabel,
    "clips": recordings.run_clips,
    "label": label.run_label,
    "cache": runs.run_cache,
    "demo": demo.run_demo,
}


def run_command(arguments: list[str]) -> None:
    """Run one command, given as on the command line.

    Args:
        arguments: The command's name and its arguments.

    Raises:
        MienError: For any bad input.
    """
    name, *arguments = arguments or ["--help"]
    if name in ("-h", "--help"):
        print("usage: mien COMMAND [--help]\n")
        print("\n".join(f"  {key:10}{function.__doc__}" for key, function in COMMANDS.items()))
    elif name == "--version":
        print(__version__)
    elif name in COMMANDS:
        from mien.io.images import set_pillow_pixel_limit

        set_pillow_pixel_limit()
        COMMANDS[name](ArgumentParser(name, COMMANDS[name].__doc__), arguments)
    else:
        raise MienError(f"there is no command '{name}'; choose from {', '.join(COMMANDS)}")


def main() -> None:
    """Run the command in `sys.argv`, and report any error in one line with a non-zero status."""
    # Importing torch creates a million objects, which frequent collections would scan in vain.
    gc.set_threshold(_GC_THRESHOLD)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for file names
    signal.signal(signal.SIGTERM, _raise_terminated)
    redirect_library_caches()
    enable_log_messages()
    try:
        run_command(sys.argv[1:])
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (MienError, OSError) as error:
        sys.exit(f"mien: {format_error(error)}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"mien: {format_error(error)}; if this is the prediction-only install, "
            "`pip install .` in mien's checkout adds the rest"
        )
    except MemoryError:
        sys.exit("mien: out of memory; use smaller images or batches, or fewer jobs")
    except KeyboardInterrupt as error:
        advice = format_error(error) or "nothing finished is lost, so repeat the command to go on"
        print(f"mien: interrupted; {advice}", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT))


def _raise_terminated(*_: object) -> None:
    raise Terminated
