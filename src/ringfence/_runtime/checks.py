"""The one check of a number that a user passes."""

from ringfence.errors import UsageError


def check_limit(
    name: str,
    value: object,
    *,
    whole: bool = True,
    least: int = 0,
    unit: str = "seconds",
    required: bool = False,
    zero: bool = True,
) -> None:
    """Refuse a limit that is not a finite number of at least `least`.

    `None` passes unless it is `required`, and 0 fails without `zero`.
    """
    if (value is None and not required) or (
        isinstance(value, int if whole else (int, float))
        and not isinstance(value, bool)
        and least <= value < 2**63
        and (zero or value > 0)
    ):
        return
    kind = "a whole number" if whole else f"a number of {unit}" if unit else "a number"
    bound = f"{least} or more" if zero else "above 0"
    raise UsageError(f"{name} is {value!r:.40}. Use {kind}, {bound}.")
