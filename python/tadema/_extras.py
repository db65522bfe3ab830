"""Says which extra installs a missing library."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this part of tadema needs {extra}, which does not import ({error}); "
            f"install it with `pip install 'tadema[{extra}]'`",
            name=error.name,
        ) from error
