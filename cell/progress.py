"""How a long job reports on itself, without knowing who listens."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with a step's name and the share of it that is done, from 0 to 1."""


def quiet(step: str, done: float) -> None:
    """Report to nobody."""
