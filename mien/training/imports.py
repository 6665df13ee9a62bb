"""Importing a user's classes, and restricting what a stored run's config.yaml may import."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from jsonargparse import set_parsing_settings
from jsonargparse._common import parsing_settings  # the public API cannot remove a denylist entry
from pytorch_lightning import LightningModule
from torch import nn

from mien.data.readers.registry import USER_READERS
from mien.errors import MienError, describe_cause
from mien.models.registry import USER_NETWORKS, register_network

_TRUSTED_MODULES = (
    *("mien.callbacks", "torch.nn", "torch.optim", "pytorch_lightning.cli.ReduceLROnPlateau"),
    *(
        f"{package}.{module}"
        for package in ("pytorch_lightning", "lightning_fabric")
        for module in ("accelerators", "callbacks", "loggers", "plugins", "profilers", "strategies")
    ),
)
# An option such as --data.root is no import path, and must not allow a run to import data.py.
_IMPORT_PATH = re.compile(r"(?<![\w./-])[^\W\d]\w*(?:\.[^\W\d]\w*)+(?![\w/])")
_DENIED_MESSAGE = re.compile(r"Add '(.+?)' to import_path_allowlist")
_allowed_paths = ContextVar[tuple[str, ...] | None]("allowed_paths", default=None)


def find_import_paths(*values: Any) -> list[str]:
    """Return the dotted names in `values` that could be import paths of untrusted modules.

    Args:
        *values: Configs or arguments, which are searched as text.

    Returns:
        The sorted names, without those in trusted modules.
    """
    names = {name for value in values for name in _IMPORT_PATH.findall(str(value))}
    names -= {name for name in names if os.path.lexists(name)}  # a file name, such as fer2013.csv
    return sorted(name for name in names if not _is_within(name, _TRUSTED_MODULES))


def list_user_imports(config: dict[str, Any]) -> list[str]:
    """Return what another process must import to run `config` as this one would.

    Args:
        config: Resolved settings.

    Returns:
        Import paths, including the modules that register its networks and datasets.
    """
    registered = (*USER_READERS.items(), *USER_NETWORKS.items())
    paths = {factory.__module__ for name, factory in registered if repr(name) in repr(config)}
    for path in find_import_paths(config):
        module_name, _, name = path.rpartition(".")
        if callable(getattr(sys.modules.get(module_name), name, None)):
            paths.add(path)
    return sorted(paths)


def add_working_directory(*values: Any) -> None:
    """Make the working directory importable, if a dotted name in `values` is a file in it.

    Args:
        *values: Configs or arguments. Names that `restrict_imports` denies are ignored.
    """
    paths = filter(_is_allowed, find_import_paths(*values))
    names = {path.partition(".")[0] for path in paths}
    is_local = any(Path(f"{name}.py").is_file() or any(Path(name).glob("*.py")) for name in names)
    if is_local and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that it shadows no installed package


def import_user_code(path: str) -> Any:
    """Import a module, class or function that the user trusts. A network becomes registered.

    Args:
        path: Its dotted name.

    Returns:
        The imported object.

    Raises:
        MienError: If it cannot be imported, or `restrict_imports` does not allow it.
    """
    if not _is_allowed(path):
        raise _create_denied_error("the run's config.yaml", path)
    add_working_directory(f"{path}.x")
    try:
        value = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise MienError(f"{path}: cannot be imported ({describe_cause(error)})") from error
    is_network = inspect.isclass(value) and issubclass(value, nn.Module)
    if (is_network and not issubclass(value, LightningModule)) or inspect.isfunction(value):
        register_network(value, path.rpartition(".")[2])
    return value


def import_subclass[T](path: str, base: type[T], option: str) -> type[T]:
    """Return the subclass of `base` at `path`. One that is imported already needs no permission.

    Args:
        path: Its dotted name.
        base: The required base class.
        option: The setting that names it, for error messages.

    Returns:
        The class.

    Raises:
        MienError: If it cannot be imported, or is no such subclass. The message names `option`.
    """
    module_name, _, name = path.rpartition(".")
    value = vars(sys.modules[module_name]).get(name) if module_name in sys.modules else None
    value = value or import_user_code(path)
    if not (inspect.isclass(value) and issubclass(value, base)):
        package = base.__module__.rpartition(".")[0]
        raise MienError(f"{option}: {path} must be a subclass of {package}.{base.__name__}")
    return value


@contextmanager
def restrict_imports(allow_import: Sequence[str], *user_settings: Any) -> Iterator[None]:
    """Allow only the classes of mien, Lightning and torch, and those that the user names.

    Args:
        allow_import: Modules or classes to allow. They are imported first.
        *user_settings: The user's own configs and arguments, whose import paths are allowed too.

    Raises:
        MienError: If one of `allow_import` cannot be imported.
    """
    for path in allow_import:
        import_user_code(path)
    previous, allowed = dict(parsing_settings), (*allow_import, *find_import_paths(*user_settings))
    allowlist = [*_TRUSTED_MODULES, *allowed]
    set_parsing_settings(import_path_denylist=["*"], import_path_allowlist=allowlist)
    token = _allowed_paths.set(allowed)
    try:
        yield
    finally:
        _allowed_paths.reset(token)
        parsing_settings.update(previous)


def check_import_denied(error: Exception, source: object) -> None:
    """Raise MienError if `error`, from jsonargparse, reports an import that was denied.

    Args:
        error: The parser's exception.
        source: The config's name in error messages.

    Raises:
        MienError: With the --allow_import option that would permit the import.
    """
    if match := _DENIED_MESSAGE.search(" ".join(str(error).split())):
        raise _create_denied_error(source, match[1]) from error


def _is_allowed(path: str) -> bool:
    return (allowed := _allowed_paths.get()) is None or _is_within(path, allowed)


def _is_within(path: str, prefixes: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{prefix}.") for prefix in prefixes)


def _create_denied_error(source: object, path: str) -> MienError:
    reason = f"names {path}, which is not a class of mien or Lightning"
    return MienError(f"{source}: {reason}; if you trust it, add --allow_import {path}")
