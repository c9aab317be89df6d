"""The part of the scanner that reads what is left outside the process: in a file or a session."""

import ast
import re

from ringfence.audit.scan.assignments import Assignments
from ringfence.audit.scan.syntax import is_fixed, last_name

# With no LOCAL, these last as long as the connection, which a pool gives to the next request.
_SETS_UP = re.compile(
    r"(?i)\s*(SET (SESSION )?(search_path|ROLE|\w+\.\w+)|USE(?= )|SELECT set_config(?=.*false\)))"
)
SAVES = frozenset({"export", "imwrite", "save", "savefig", "to_csv", "to_excel"})
_TELLS = re.compile(r"print|debug|info|chmod")


class Resources(Assignments):
    def note_statement(self, node: ast.expr, varies: bool) -> None:
        parts = node.values if isinstance(node, ast.JoinedStr) else [getattr(node, "left", node)]
        text = "".join(map(self._constant, parts))
        if (found := _SETS_UP.match(text)) and (varies or " :" in text):
            self.facts.statements.append((found[1], self.here(node.lineno)))

    def note_files(self, name: str, node: ast.Call) -> None:
        """Note a file that is written under a constant name, and then handed on."""
        files = self.frame.files
        for each in node.args[:2]:
            if path := self._path(each):
                mode = self._constant(node.args[-1]) if node.args[1:] else ""
                if each is node.args[0] and (
                    mode in ("w", "wb") if name == "open" else name in SAVES
                ):
                    files[path] = self.here(node.lineno)
                elif path in files and not _TELLS.fullmatch(name):
                    self.facts.names.append((path, files.pop(path)))

    def _path(self, node: ast.expr) -> str:
        """A file's name, if it is made of constants and the name that an upload came with."""
        match node := self._only_value(node):
            case ast.JoinedStr(parts) | ast.Call(ast.Attribute(_, "join"), parts):
                pass
            case ast.BinOp(left, ast.Div(), right):
                parts = [left, right]
            case _:
                return self._constant(node) or (last_name(node) if is_fixed(node) else "")
        parts = [each.value if isinstance(each, ast.FormattedValue) else each for each in parts]
        if all(is_fixed(each) or last_name(each) == "filename" for each in parts):
            return "/".join(self._constant(each).rstrip("/") or last_name(each) for each in parts)
        return ""

    def _only_value(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self.frame.assigned:
            once = not any(each.name == node.id for each in self.frame.replaced[:50])
            return self.frame.assigned[node.id] if once else node
        return node

    def _constant(self, node: ast.expr) -> str:
        node = self._only_value(node)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
