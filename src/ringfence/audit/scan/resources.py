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
WRITES = frozenset({"write_bytes", "write_text"})
_TELLS = re.compile(r"print|debug|info|chmod|Path|str|join|dirname|exists")
# With the same arguments, two requests get the same text from these, or do in the same second.
_PURE = re.compile(
    r"Path|join|str|int|basename|secure_filename|lower|time|now|strftime|getcwd|gettempdir"
)
_SETTINGS = ("config", "settings")


class Resources(Assignments):
    def note_statement(self, node: ast.expr, varies: bool) -> None:
        parts = node.values if isinstance(node, ast.JoinedStr) else [getattr(node, "left", node)]
        text = "".join(map(self._constant, parts))
        if (found := _SETS_UP.match(text)) and (varies or " :" in text):
            self.facts.statements.append((found[1], self.here(node.lineno)))

    def note_files(self, name: str, node: ast.Call) -> None:
        """Note a file that is written under a constant name, and then handed on."""
        files = self.frame.files
        if name in WRITES and (path := self._path(getattr(node.func, "value", node))):
            files[path] = self.here(node.lineno)
        for each in node.args[:2]:
            each = each.elts[-1] if type(each) is ast.List and each.elts else each  # A command.
            if path := self._path(each):
                mode = self._constant(node.args[-1]) if node.args[1:] else ""
                if each is node.args[0] and (
                    mode in ("w", "wb", "wb+", "w+") if name == "open" else name in SAVES
                ):
                    files[path] = self.here(node.lineno)
                elif path in files and not _TELLS.fullmatch(name):
                    self.facts.names.append((path, files.pop(path)))

    def _path(self, node: ast.expr, depth: int = 6) -> str:
        """A file's name, if it is made of constants, the time and the name of an upload."""
        parts: list[ast.expr] = []
        match node := self.only_value(node):
            case ast.JoinedStr(parts):
                pass
            case ast.FormattedValue(inner):
                parts = [inner]
            case ast.BinOp(left, ast.Div() | ast.Add(), right):
                parts = [left, right]
            case ast.Call(_, parts) if _PURE.fullmatch(last_name(node)):
                if not parts:
                    return last_name(node)
            case ast.Subscript(table, key) if is_fixed(key) and last_name(table) in _SETTINGS:
                return self._constant(key)
            case ast.Attribute(owner, "name") if "FILES" in ast.dump(self.only_value(owner)):
                return "filename"
            case ast.Attribute(_, "filename"):
                return "filename"
            case _:
                return self._constant(node) or (last_name(node) if is_fixed(node) else "")
        texts = [self._path(each, depth - 1) for each in parts[:8]] if depth else []
        return "/".join(each.rstrip("/") for each in texts) if all(texts) else ""

    def only_value(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self.frame.assigned:
            once = not any(each.name == node.id for each in self.frame.replaced[:50])
            return self.frame.assigned[node.id] if once else node
        return node

    def _constant(self, node: ast.expr) -> str:
        node = self.only_value(node)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
