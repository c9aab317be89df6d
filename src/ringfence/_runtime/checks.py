"""The one check of a number that a user passes."""

from ringfence.errors import UsageError


def check_limit(
    name: str, value: object, *, whole: bool = True, least: int = 0, unit: str = "seconds"
) -> None:
    """Refuse a limit that is neither `None` nor a finite number of at least `least`."""
    if value is None or (
        isinstance(value, int if whole else (int, float))
        and not isinstance(value, bool)
        and least <= value < 2**63
    ):
        return
    kind = "a whole number" if whole else f"a number of {unit}"
    raise UsageError(f"{name} is {value!r:.40}. Use {kind}, {least} or more.")
