"""Which modules are the project's own, and which of their names a test may change."""

from __future__ import annotations

import os
import sys
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from inspect import getattr_static
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from ringfence.errors import UsageError
from ringfence.testing.objects import own_dict

_SETTINGS = ("pollution-allow", "pollution-packages")
_INSTALLED = frozenset(("site-packages", "dist-packages"))


class Project:
    """The modules under a folder, but for installed ones, and the packages that are named.

    Args:
        root: The folder.
        allow: Dotted names of variables, classes and modules that are not watched.
        packages: The names of more packages to watch, wherever they are.
    """

    def __init__(self, root: Path, allow: Iterable[str] = (), packages: Iterable[str] = ()) -> None:
        self._root = root.resolve()
        self._allow = tuple(allow)
        self._allowed = tuple(f"{name}." for name in self._allow)
        self._packages = tuple(f"{name}." for name in packages)
        self._stdlib = Path(os.__file__).resolve().parent
        self._files: dict[str, bool] = {}
        self.loads: Counter[int] = Counter()  # How often each namespace was filled, by its id.

    @classmethod
    def at(cls, root: Path) -> Self:
        """With the settings of the nearest `pyproject.toml`."""
        files = (folder / "pyproject.toml" for folder in (root, *root.parents))
        if (file := next(filter(Path.is_file, files), None)) is None:
            return cls(root)
        try:
            table = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get("ringfence", {})
            given = {key: value for key, value in table.items() if key.startswith("pollution")}
        except (OSError, ValueError, AttributeError) as error:
            raise UsageError(f"Cannot read [tool.ringfence] in {file}: {error}") from error
        for key, names in given.items():
            if key not in _SETTINGS:
                raise UsageError(f"{file} sets {key!r:.60}. Use {' or '.join(_SETTINGS)}.")
            if not (isinstance(names, list) and all(isinstance(n, str) and n for n in names)):
                raise UsageError(f'{key} in {file} takes a list of dotted names, as in ["app.x"].')
        # pytest's root can be the tests' own folder, with the package beside it.
        return cls(file.parent, *(given.get(key, ()) for key in _SETTINGS))

    def owns(self, name: str, file: object) -> bool:
        if f"{name}.".startswith(self._packages):
            return True
        if type(file) is not str:
            return False
        if file not in self._files:
            path = Path(file).resolve()
            inside = path.is_relative_to(self._root) and not path.is_relative_to(self._stdlib)
            self._files[file] = inside and _INSTALLED.isdisjoint(path.parts)
        return self._files[file]

    def modules(self) -> Iterator[tuple[str, dict[str, Any], bool]]:
        """Each one's name and namespace, and whether it is allowed. Importers come last."""
        for name, module in sys.modules.copy().items():
            if issubclass(type(module), ModuleType) and name != "__main__":
                namespace = ModuleType.__getattribute__(module, "__dict__")
                if self.owns(name, namespace.get("__file__")):
                    yield name, namespace, f"{name}.".startswith(self._allowed)

    def allowed_attributes(self) -> Iterator[tuple[object, str]]:
        """For each allowed name, the object that has the attribute, or a module's namespace."""
        for name in self._allow:
            *parts, last = name.split(".")
            for split in range(1, len(parts) + 1):
                owner: object = sys.modules.get(".".join(parts[:split]))
                for part in parts[split:]:
                    owner = getattr_static(owner, part, None)
                if owner is not None:
                    yield own_dict(owner) if issubclass(type(owner), ModuleType) else owner, last
