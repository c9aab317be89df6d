"""The first rule of the design: nothing mutable at module or class level."""

import ast
import dataclasses
import enum
import importlib
import inspect
import logging
import os
import pkgutil
import re
import subprocess
import sys
import types
from contextvars import ContextVar
from pathlib import PurePath

import click

import ringfence

MODULES = [info.name for info in pkgutil.walk_packages(ringfence.__path__, "ringfence.")]
FIXED = (
    *(types.NoneType, types.EllipsisType, int, float, str, bytes, range, re.Pattern, PurePath),
    *(enum.Enum, type, types.ModuleType, types.UnionType, types.GenericAlias),
    *(types.FunctionType, types.BuiltinFunctionType, types.MemberDescriptorType),
    *(types.GetSetDescriptorType, types.MethodWrapperType, property, classmethod, staticmethod),
    *(ContextVar, ringfence.RequestVar, ringfence.Tool, logging.Logger, click.Command),
)
# Type hints, and declarations that a library reads: fixtures, hooks, signals and tuple fields.
DECLARATIONS = ("typing", "future", "pytest", "pluggy", "collections", "typing_extensions")


def is_fixed(value):
    if isinstance(value, tuple | frozenset):
        return all(map(is_fixed, value))
    if isinstance(value, types.MappingProxyType):
        return all(map(is_fixed, value.values()))
    if isinstance(value, types.FunctionType):
        return is_fixed((*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()))
    if isinstance(value, FIXED) or type(value) is object:
        return True
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:
        return all(is_fixed(getattr(value, field.name)) for field in dataclasses.fields(value))
    package = type(value).__module__.split(".")[0].strip("_")
    return package in DECLARATIONS and not hasattr(value, "clear")


def mutable_names(holder, node):
    """The mutable things among those that the source defines; imports are checked at home."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef) and child.name in vars(holder):
            inner = mutable_names(vars(holder)[child.name], child)
            yield from (f"{child.name}.{name}" for name in inner)
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Name):
            name = getattr(child, "name", None) or (isinstance(child.ctx, ast.Store) and child.id)
            if name != "__all__" and not is_fixed(vars(holder).get(name)):
                yield name
        else:
            yield from mutable_names(holder, child)


def test_no_module_or_class_holds_mutable_state():
    found = []
    for name in (name for name in MODULES if not name.endswith("__main__")):
        source = inspect.getsource(module := importlib.import_module(name))
        found += (f"{name}.{each}" for each in mutable_names(module, ast.parse(source)))
        assert not re.search(r"^\s*global \w", source, re.M), name
    # The one exception is the event loop that each thread keeps for itself.
    assert found == ["ringfence._runtime.kept._thread"]


def test_the_check_finds_each_kind():
    source = (
        "import collections, functools\n"
        "runs = {}\nnested = (1, [])\nqueue = collections.deque()\nfine = (1, frozenset('a'))\n"
        "def default(seen=[]): ...\n"
        "@functools.cache\ndef cached(): ...\n"
        "class Manager:\n    instances = set()\n"
    )
    module = types.ModuleType("app")
    exec(source, vars(module))
    found = list(mutable_names(module, ast.parse(source)))
    assert found == ["runs", "nested", "queue", "default", "cached", "Manager.instances"]


def test_importing_the_core_loads_no_client_driver_or_extra():
    code = "import sys; from ringfence import *; import ringfence.models; print(*sys.modules)"
    env = {k: v for k, v in os.environ.items() if "COVERAGE" not in k}  # It would load sqlite3.
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True, env=env).split())
    heavy = {"aiohttp", "sqlite3", "psycopg", "click", "rich", "mcp", "a2a", "celery", "pytest"}
    assert "pydantic" in loaded
    assert not loaded & heavy
