"""Applies `# ringfence: ignore` comments, and reports those that do nothing."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from ringfence.audit.finding import RULES, Finding, Remark


class Ignores:
    def __init__(self) -> None:
        self._comments: dict[tuple[Path, int], list[str] | None] = {}
        self._used: set[tuple[Path, int, str]] = set()

    def add(self, file: Path, comments: dict[int, list[str] | None]) -> None:
        self._comments |= {(file, line): rules for line, rules in comments.items()}

    def keeps(self, finding: Finding) -> bool:
        """False if a comment is on the finding's line, or on every line that writes to it."""
        writers = [self._covers(finding, file, line) for file, line, _ in finding.writers]
        return not (self._covers(finding, finding.file, finding.line) or (writers and all(writers)))

    def _covers(self, finding: Finding, file: Path, line: int) -> bool:
        if (rules := self._comments.get((file, line))) is None:
            return False
        fitting = {finding.rule, finding.also}.intersection(rules) if rules else {""}
        self._used.update((file, line, rule) for rule in fitting)
        return bool(fitting)

    def warnings(self) -> Iterator[Remark]:
        for (file, line), rules in self._comments.items():
            if rules is None:
                yield Remark(
                    file, line, "this comment is mistyped. Write # ringfence: ignore[RULE]"
                )
                continue
            for rule in rules or [""]:
                if rule and rule not in RULES:
                    yield Remark(file, line, no_such_rule(rule))
                elif (file, line, rule) not in self._used:
                    comment = f"ignore[{rule}]" if rule else "ignore"
                    yield Remark(file, line, f"this {comment} is unused. Remove it")


def no_such_rule(name: str) -> str:
    close = get_close_matches(name, RULES, 1)
    advice = f"Did you mean {close[0]}?" if close else f"The rules are {', '.join(RULES)}"
    return f"no rule is called {name}. {advice}"
