"""The error for invalid input, and its messages. It imports no JAX, so the CLI starts quickly."""

import difflib
from collections.abc import Collection, Iterable

_MAX_LISTED_CHOICES = 40  # A longer list is truncated, so that the suggestion stays visible.
_MAX_CAUSE_LENGTH = 300


class InputError(ValueError):
    """An error in the caller's input, as opposed to a defect in jaxrobust.

    Attributes:
        parameter: The name of the argument to change, if the message concerns one. The CLI
            translates it to the corresponding flag.
    """

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Returns `value`, the argument `name`, or raises InputError if it is not one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    max_count = 5 if len(choices) > _MAX_LISTED_CHOICES else _MAX_LISTED_CHOICES
    listed = format_truncated_list(choices, max_count)
    raise InputError(
        f"{name} must be one of {listed}; got {value!r}.{format_suggestion(value, choices)}"
    )


def format_suggestion(value: object, choices: Collection[str]) -> str:
    """Returns " Did you mean ...?" with the choices that resemble `value`, or "" if none does."""
    text = str(value)[:100].lower()
    matches = difflib.get_close_matches(text, choices, 1, 0.7)
    matches = matches or [choice for choice in choices if text and text in choice][:3]
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Returns the first `max_count` items, separated by commas, and the number of the others."""
    texts = list(map(str, items))
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def summarize_error(error: BaseException) -> str:
    """Returns the start of another library's error message, on one line."""
    return " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
