"""The expected errors, which commands report without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid input that the user can correct. Commands exit with code 2."""


class ClassNotAllowedError(InputError):
    """A model file names a custom class that the user has not named."""


class FailedError(RuntimeError):
    """The failure of a valid request. Commands exit with code 1."""


class DivergedError(FailedError):
    """A training failure: non-finite values, or a collapsed model."""


def make_unknown_name_error(
    category: str, name: object, valid_names: Iterable[str], listed_names: Iterable[str] = ()
) -> InputError:
    """Suggest the closest of `valid_names`, or else list `listed_names` (by default, all)."""
    choices = list(valid_names)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    listing = ", ".join(listed_names or choices)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {listing}"
    return InputError(f"unknown {category} '{name}'; {hint}")


@contextmanager
def collect_errors(messages: list[str], prefix: str = "") -> Iterator[None]:
    """Suppress an `InputError`, and append each of its lines to `messages` after `prefix`."""
    try:
        yield
    except InputError as error:
        messages += [prefix + line for line in str(error).splitlines()]


def raise_errors(messages: Iterable[str]) -> None:
    """Raise one `InputError` with a line for each of `messages`, unless there are none."""
    if text := "\n".join(messages):
        raise InputError(text)


def format_failure_reason(error: BaseException) -> str:
    """Return the first line of `error`, prefixed by its type if the error is unexpected."""
    summary = str(error).strip().partition("\n")[0]
    is_expected = isinstance(error, InputError | FailedError)
    return summary if is_expected else f"{type(error).__name__}: {summary}"
