"""Whether each call that a record of the surface allows can still be made."""

import ast
import inspect
import re
from importlib import import_module
from inspect import Parameter

import click

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
LINE = re.compile(r"\s*([\w.]+)(\(.*\))?( async)?((?: < \w+)*)(?: = ([\w.]+))?")


def name_breaks(lines, load=import_module):
    """A sentence for each recorded name that is gone, or cannot be called as it was."""

    def resolve(name):
        module, _, last = name.rpartition(".")
        return getattr(load(module), last)

    for line in lines:
        name, arguments, is_async, bases, alias = LINE.fullmatch(line).groups()
        try:
            if not name.startswith("."):
                owner, holder = name, None
                value = holder = resolve(name)
            elif holder is not None:
                name = owner + name
                value = member(holder, name.rpartition(".")[2])
            else:
                continue
        except (AttributeError, ImportError):
            yield f"{name} is gone"
            continue
        module, _, last = name.rpartition(".")
        if value is holder and last not in load(module).__all__:
            yield f"{name} has left __all__"
        if alias and value is not resolve(alias):
            yield f"{name} is not {alias}"
        for base in bases.split(" < ")[1:]:
            if base not in [cls.__name__ for cls in value.__mro__]:
                yield f"{name} is not a {base}"
        if arguments:
            if bool(is_async) != inspect.iscoroutinefunction(value):
                yield f"{name} has changed between sync and async"
            yield from (f"{name}: {why}" for why in argument_breaks(arguments, value))


def member(cls, name):
    """A member of the class's instances. That of its metaclass, such as `__call__`, is none."""
    for base in cls.__mro__:
        if name in vars(base) or name in inspect.get_annotations(base):
            return getattr(cls, name, None)
    raise AttributeError(name)


def recorded(arguments):
    """The parameters that a record's text stands for. A default of `...` is any default."""
    scope = {}
    exec(ast.unparse(ast.parse(f"def fn{arguments}: ...")), scope)
    return list(inspect.signature(scope["fn"]).parameters.values())


def argument_breaks(arguments, fn):
    if not callable(fn):
        yield "it cannot be called"
        return
    today = [p for p in inspect.signature(fn).parameters.values() if p.name != "self"]
    unused = list(today)
    for place, old in enumerate(recorded(arguments)):
        if old.kind in STARRED:
            found = [p for p in today if p.kind == old.kind]
        elif old.kind == Parameter.POSITIONAL_ONLY:
            found = [p for p in today[place : place + 1] if p.kind in POSITIONAL]
        else:
            kinds = (old.kind, Parameter.POSITIONAL_OR_KEYWORD)
            found = [p for p in today if p.name == old.name and p.kind in kinds]
        if not found:
            yield f"{old.name} cannot be passed as it was"
            continue
        [new] = found
        unused.remove(new)
        if old.kind in (*POSITIONAL, Parameter.VAR_POSITIONAL) and today.index(new) != place:
            yield f"{old.name} has moved"
        if old.default is not old.empty and (
            new.default is new.empty or repr(old.default) not in ("Ellipsis", repr(new.default))
        ):
            yield f"the default of {old.name} has changed"
    for new in unused:
        if new.default is new.empty and new.kind not in STARRED:
            yield f"{new.name} is new, and has no default"


def flag_breaks(line, main):
    """The same for a line such as `$ ringfence audit paths --format=text[text|json]`."""
    command, words = main, line.split()[2:]
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        if (command := command.get_command(click.Context(command), words.pop(0))) is None:
            yield "the command is gone"
            return
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    unused = list(command.params)
    for word in words:
        flags, default, choices = re.fullmatch(
            r"([^=\[]+)(?:=([^\[]*))?(?:\[(.*)])?", word
        ).groups()
        among = command.params if word.startswith("-") else [*arguments[:1]]
        found = [p for p in among if {*flags.split("/")} <= {*p.opts, *p.secondary_opts}]
        if not found:
            yield f"{flags} is gone, or has moved"
            continue
        [new] = found
        unused.remove(new)
        arguments = [p for p in arguments if p is not new]
        if default != (str(new.default) if type(new.default) in (int, str) else None):
            yield f"the default of {flags} has changed"
        if choices and not {*choices.split("|")} <= {*new.type.choices}:
            yield f"{flags} has lost a choice"
    yield from (f"{p.name} is new, and is required" for p in unused if p.required)
