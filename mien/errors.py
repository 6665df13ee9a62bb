"""User-facing exceptions, and helpers that format their messages."""


class MienError(Exception):
    """An error that the user can correct. Its one-line message names the file or option."""


class Interrupted(MienError):
    """The user or a scheduler requested a stop, so no further run may start."""


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which stops a command in the same way as Ctrl-C."""


def format_error(error: BaseException) -> str:
    """Return the message of `error` and its notes, which give recovery hints, on one line."""
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    parts = filter(None, [text, *getattr(error, "__notes__", [])])
    return " ".join("; ".join(parts).splitlines())


def describe_cause(error: BaseException, max_length: int = 200) -> str:
    """Summarize a library's exception for the message of a `MienError`.

    Args:
        error: The exception that was caught.
        max_length: The number of characters after which the text is truncated.

    Returns:
        One line, which includes the exception type if the message alone is uninformative.
    """
    text = " ".join(format_error(error).split())
    if not text or isinstance(error, KeyError):
        text = f"{type(error).__name__} {text}".strip()
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def check_option(condition: bool, option: str, allowed: str, value: object) -> None:
    """Validate the value of an option.

    Args:
        condition: Whether `value` is valid.
        option: The option's name, such as `data.size`.
        allowed: A description of the valid values, which follows "must be".
        value: The value that was given.

    Raises:
        MienError: If `condition` is false.
    """
    if not condition:
        raise MienError(f"{option} must be {allowed}, not {value}")


def format_names(names: list[str], max_count: int = 10) -> str:
    """Join the first `max_count` of `names` with commas, and append a count of the rest."""
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text
