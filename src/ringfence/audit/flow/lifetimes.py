"""Which objects outlive a request, by where their classes are called and who holds them."""

import re
from collections import defaultdict
from enum import IntEnum

from ringfence.audit.facts import CONSTRUCTORS, ITEMS, KEY, Call, Facts, Symbol, Write
from ringfence.audit.flow.calls import CallGraph
from ringfence.audit.flow.names import is_single
from ringfence.audit.flow.phases import Caller, Phases, is_request


class Life(IntEnum):
    SHORT = 0  # Made for one request, one call or one key.
    UNKNOWN = 1  # Never made in the project, or made both ways.
    LIKELY = 2  # The same, but of a kind that an application builds once.
    LONG = 3


# Frameworks build one of these and give it every request.
_HOSTED = re.compile(
    r"Middleware(Mixin)?$|(Model|User)Admin$|(Tabular|Stacked)Inline$|AdminSite$|Servicer$"
    r"|Interceptor$|^(Cog|AppConfig|AgentExecutor)$"
)
_HOSTED_CALLS = (
    frozenset({"scope", "receive", "send"}),
    frozenset({"environ", "start_response"}),
    frozenset({"request", "call_next"}),
)
_COPIES = re.compile(r"copy|clone")
_HOOKS = ("process_request", "process_response", "process_view", "process_exception")
_BUILT_ONCE = re.compile(
    r"(Tool|Tool[kK]it|Tool[sS]et|Client|Service|Manager|Server|App|Application|Agent|Provider"
    r"|Router|Registry|Engine|Executor|Schema|Gateway|Adapter|Repository|Store|Bot|Plugin|Backend"
    r"|Authenticator|Auth|Hooks?|CallbackHandler|Wrapper|Instrumentor|Pipeline|Retriever|Throttle"
    r"|Limiter|Dispatcher|Orchestrator|Proxy|LLM|API|Api)(Base|Mixin)?$"
)
_PER_REQUEST = re.compile(
    r"(View|ViewSet|RequestHandler|Endpoint|Consumer|Form|Serializer|Request|Response|Responder"
    r"|Connection|Protocol|Stream|Context|ContextManager|Span|Error|Exception|Builder)$"
)


class Lifetimes:
    def __init__(self, graph: CallGraph, phases: Phases, facts: Facts) -> None:
        self._graph, self._phases = graph, phases
        self._sites: dict[Symbol, list[Call]] = defaultdict(list)
        self._kept: dict[object, Write] = {}
        self._held: dict[Symbol, list[Symbol]] = defaultdict(list)
        self._own: dict[Symbol, Life] = {}
        self._family: dict[Symbol, Life] = {}
        for call in facts.calls:
            if call.made and "test" not in call.scope.module.marks:
                self._sites[call.made].append(call)
        for use in facts.uses:
            if isinstance(use, Write) and use.symbol and "test" not in use.scope.module.marks:
                self._kept.update((root, use) for root, ref in use.same if type(root) is Call)
        for use in facts.uses:  # A `__new__` that keeps its result gives it to every caller.
            if use.op == "rebind" and use.scope.short == "__new__" and use.root is use.scope.parent:
                use.root.marks.add("one-instance")
        for cls in facts.classes:
            if "test" in cls.module.marks:
                continue
            if self._hosted(cls):
                phases.start(each for name, each in cls.members.items() if name in CONSTRUCTORS)
            for attribute in cls.inner.values():
                if attribute.hint and (held := graph.class_in(attribute)):
                    self._held[held].append(cls)

    def of(self, cls: Symbol) -> Life:
        """The longest life among the instances that run this class's methods."""
        if cls not in self._family:
            self._family[cls] = Life.UNKNOWN  # The answer inside a cycle.
            below = self._graph.subclasses.get(cls, [])[:50]
            lives = [self._life(each) for each in below]
            if self._sites.get(cls) or not lives or self._hosted(cls):
                lives.append(self._life(cls))
            both = self._sites.get(cls) and lives[-1] <= Life.UNKNOWN
            most = Life.UNKNOWN if both else Life.LIKELY if Life.SHORT in lives else Life.LONG
            self._family[cls] = min(
                max(lives), Life.LONG if self._hosted(cls) and not both else most
            )
        return self._family[cls]

    def of_variable(self, symbol: Symbol) -> Life:
        owner = symbol.parent or symbol
        if is_single(symbol):
            return Life.LONG
        if "instance" in symbol.marks:
            return self.of(owner)
        if "closure" not in symbol.marks or self._phases.serving.get(owner, 0) > Caller.UNSEEN:
            return Life.SHORT
        return Life.LONG if owner in self._phases.starting else Life.LIKELY

    def is_for_users(self, symbol: Symbol) -> bool:
        """Whether the project leaves it to its users to make the variable's owner."""
        owner = symbol.parent or symbol
        family = (owner, *self._graph.subclasses.get(owner, [])[:50])
        made = (call for each in family for call in self._sites.get(each, ()))
        return not (self._graph.callers.get(owner) or next(made, None))

    def _names(self, cls: Symbol) -> list[str]:
        return [cls.short, *self._graph.program.type_names(cls)]

    def _hosted(self, cls: Symbol) -> bool:
        names = self._names(cls)
        if any(map(_HOSTED.search, names)):
            return True
        imports = (each.refs[0] for each in cls.module.members.values() if each.kind == "alias")
        if "Task" in names[1:] and any("celery" in each for each in imports):
            return True
        if any(map(_PER_REQUEST.search, names[:2])):
            return False
        if any(map(_decorates, cls.members.values())):
            return True  # All calls of the decorated function share it.
        for name in ("__call__", "dispatch", "__init__", *_HOOKS):
            if method := cls.members.get(name):
                takes = {each.name for each in method.parameters}
                if "get_response" in takes or (name in _HOOKS and "request" in takes):
                    return True
                if name != "__init__" and any(each <= takes for each in _HOSTED_CALLS):
                    return True
        return False

    def _life(self, cls: Symbol) -> Life:
        if cls not in self._own:
            self._own[cls] = Life.UNKNOWN
            try:
                self._own[cls] = self._judge(cls)
            except RecursionError:  # A chain of holders this long tells nothing.
                return Life.UNKNOWN
        return self._own[cls]

    def _judge(self, cls: Symbol) -> Life:
        sites = self._sites.get(cls, ())
        # An example makes its objects once because it has one user.
        shown = {c for c in sites if "example" in c.scope.module.marks - cls.module.marks}
        lives = {min(self._site(c), Life.LIKELY if c in shown else Life.LONG) for c in sites}
        lineage, names = self._graph.program.lineage(cls), self._names(cls)
        if any("one-instance" in each.marks for each in lineage):
            return Life.LONG
        maker = next((c.members["__init__"] for c in lineage if "__init__" in c.members), None)
        if maker and any(map(is_request, maker.parameters)):
            return Life.SHORT
        if any(call.scope.parent is cls and _COPIES.search(call.scope.short) for call in sites):
            return Life.UNKNOWN  # It makes a new one of itself, as for each run.
        if Life.LONG in lives:
            if lives <= {Life.LONG, Life.LIKELY}:
                return Life.LONG
            return Life.LIKELY if Life.SHORT not in lives or self._hosted(cls) else Life.UNKNOWN
        if lives == {Life.SHORT}:
            return Life.SHORT
        if any(map(self._hosted, lineage)):
            return Life.LONG
        if any(map(_PER_REQUEST.search, (n for n in names if n != "Protocol"))):
            return Life.SHORT
        if Life.SHORT in lives or any("cloned" in each.marks for each in lineage):
            return Life.UNKNOWN
        held = max((self.of(each) for each in self._held.get(cls, [])[:20]), default=Life.SHORT)
        named = Life.LIKELY if any(map(_BUILT_ONCE.search, names)) or _serves(cls) else Life.UNKNOWN
        return max(named, min(held, Life.LIKELY), *lives)

    def _site(self, call: Call, depth: int = 2) -> Life:
        """How long the object lives that this call makes."""
        scope, kept = call.scope, self._kept.get(call)
        serving = self._phases.serving.get(scope, Caller.NONE)
        if scope.kind != "function" or "cached" in scope.marks:
            return Life.LONG
        if kept and kept.symbol and not ITEMS.intersection(kept.ref):
            return self.of_variable(kept.symbol)
        if kept and KEY in kept.ref and serving and scope not in self._phases.starting:
            return Life.SHORT
        if scope.short in CONSTRUCTORS and scope.parent:
            return self.of(scope.parent) if call.escapes else Life.SHORT
        callers = self._graph.callers.get(scope, [])
        if depth and callers and (call, ()) in scope.returns:  # A factory: its callers decide.
            lives = {self._site(each, depth - 1) for each in callers[:20]}
            return Life.UNKNOWN if {Life.SHORT, Life.LONG} <= lives else max(lives)
        if call.escapes and scope in self._phases.starting and serving < Caller.REQUEST:
            return Life.LONG if serving < Caller.LIKELY else Life.LIKELY
        if serving > Caller.UNSEEN:
            return Life.SHORT
        if scope in self._phases.starting and (not callers or scope.short == "main"):
            return Life.LONG
        return Life.UNKNOWN if call.escapes or "factory" in scope.marks else Life.SHORT


def _decorates(method: Symbol) -> bool:
    wraps = method.short == "__call__" or ("factory" in method.marks and method.short[0] != "_")
    names = [each.name for each in method.parameters[1:]]
    return wraps and len(names) == 1 and names[0] in ("f", "fn", "func", "function", "view")


def _serves(cls: Symbol) -> bool:
    """Whether it is built with no request and then handed one, as a view's mixin is not."""
    if cls.refs or cls.short.endswith("Mixin") or {"get", "post", "dispatch"} & cls.members.keys():
        return False
    public = (each for name, each in cls.members.items() if name[0] != "_" or name == "__call__")
    return any("async" in each.marks and any(map(is_request, each.parameters)) for each in public)
