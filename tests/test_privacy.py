"""No package reads another's private attributes.

Ruff's SLF001 refuses every such read, except in the files where a package's own objects work on one
another. This holds those files to their own package.
"""

import ast
from pathlib import Path

import ringfence

PACKAGES = sorted(path.parent for path in Path(ringfence.__path__[0]).glob("*/__init__.py"))

# Ours too, but here they are asyncio's, aiohttp's and a named tuple's.
OTHERS = {
    ("_runtime", "_closed"),
    ("_runtime", "_context"),
    ("models", "_close"),
    ("store", "_fields"),
}


def private_names(package):
    """The private attributes that a package declares, and those that it uses on other objects."""
    declared, used = set(), {}
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                    declared.add(name)
                case (
                    ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store())
                ):
                    declared.add(name)
                case ast.Attribute(ast.Name("self" | "cls")):
                    pass
                case ast.Attribute(_, name) | ast.Call(
                    ast.Name("getattr" | "setattr"), [_, ast.Constant(str(name)), *_]
                ):
                    used[name] = f"{path.name}:{node.lineno}"
    return declared, {n: at for n, at in used.items() if n[0] == "_" and not n.endswith("__")}


def test_each_package_keeps_to_its_own_private_attributes():
    names = {package.name: private_names(package) for package in PACKAGES}
    ours = set().union(*(declared for declared, _ in names.values()))
    foreign = [
        f"{package}/{place} reads {name}"
        for package, (declared, used) in names.items()
        for name, place in used.items()
        if name in ours - declared and (package, name) not in OTHERS
    ]
    assert foreign == []
