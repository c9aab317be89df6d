"""What frameworks' conventions say of how long a class's instances live."""

import re

from ringfence.audit.facts import Symbol, Value
from ringfence.audit.flow.phases import is_public, is_request

# Frameworks build one of these and give it every request.
_HOSTED = re.compile(
    r"Middleware(Mixin)?$|(Model|User)Admin$|(Tabular|Stacked)Inline$|AdminSite$|Servicer$"
    r"|Interceptor$|AgentExecutor$|^(Cog|AppConfig)$"
)
# The same, as a base class from another package.
_HOSTED_BASES = re.compile(
    r"HTTPBearer|HTTPBasic|OAuth2\w+Bearer|APIKey(Header|Query|Cookie)|ContextDecorator|\w*Spider"
    r"|AuthenticationBackend|SpanProcessor|CustomLogger|LitAPI|BasePredictor"
)
_HOSTED_BY = frozenset(
    {"logging.Filter", "logging.Formatter", "template.Node", "views.Feed", "sitemaps.Sitemap"}
    | {"socketio.Namespace", "socketio.AsyncNamespace", "flask_socketio.Namespace"}
)
_HOSTED_CALLS = (
    frozenset({"scope", "receive", "send"}),
    frozenset({"environ", "start_response"}),
    frozenset({"request", "call_next"}),
    frozenset({"req", "resp"}),
)
_HOOKS = ("process_request", "process_response", "process_view", "process_exception")
_ENTRIES = ("__call__", "dispatch", "on_get", "on_post")
BUILT_ONCE = re.compile(
    r"(Tool|Tool[kK]it|Tool[sS]et|Client|Service|Manager|Server|App|Application|Agent|Provider"
    r"|Router|Registry|Engine|Executor|Schema|Gateway|Adapter|Repository|Store|Bot|Plugin|Backend"
    r"|Authenticator|Auth|Hooks?|CallbackHandler|Wrapper|Instrumentor|Pipeline|Retriever|Throttle"
    r"|Limiter|Dispatcher|Orchestrator|Proxy|LLM|API|Api|Transport|Connector|Tracer|Chain|Assistant"
    r"|Guardrail|Embedder|Embeddings|Reranker|Predictor|Llm|(AI|Chat|LLM|Language)Model|Controller"
    r"|Database|Pool|Validator|Policy|Strategy|Processor|Resolver|Storage)(Base|Mixin)?$"
)
# Of those, the names that are seldom given to what is made for each request.
SURELY_ONCE = re.compile(
    r"(Tool|Tool[kK]it|Tool[sS]et|Client|Service|Server|App|Application|Gateway|Bot|API|Api)(Base)?$"
)
PER_REQUEST = re.compile(
    r"(View|ViewSet|(Request|Web[sS]ocket)Handler|Endpoint|Consumer|Form|Serializer|Request|Response"
    r"|Responder|Connection|Protocol|Stream|Context|ContextManager|Span|Error|Exception|Builder|Result)$"
)


def is_named_as_hosted(names: list[str]) -> bool:
    return any(map(_HOSTED.search, names)) or any(map(_HOSTED_BASES.fullmatch, names[1:]))


def is_hosted(cls: Symbol, names: list[str], maker: Symbol | None) -> bool:
    """Whether a framework gives one instance every request. `names` has its bases' too."""
    if is_named_as_hosted(names):
        return True
    if not _HOSTED_BY.isdisjoint(".".join(cls.module.in_full(ref)[-2:]) for ref in cls.refs):
        return True
    if "init_app" in cls.members or "__get__" in cls.members:
        return True  # An application's extension, or a descriptor that all instances share.
    if any(map(PER_REQUEST.search, names[:2])):
        return False
    if any(map(decorates, cls.members.values())):
        return True  # All calls of the decorated function share it.
    if maker and any(each.name == "get_response" for each in maker.parameters[2:]):
        return False  # Django passes only that, so other code builds this one, at a time unknown.
    for name in ("__init__", *_ENTRIES, *_HOOKS):
        if method := cls.members.get(name):
            takes = {each.name for each in method.parameters}
            if "get_response" in takes or (name in _HOOKS and "request" in takes):
                return True
            if name != "__init__" and any(each <= takes for each in _HOSTED_CALLS):
                return True
    return False


def is_built_once(parameter: Value) -> bool:
    """Whether it is named or annotated as what an application builds once, such as a client."""
    return any(map(BUILT_ONCE.search, (parameter.name.title(), *parameter.hint[-1:])))


def decorates(method: Symbol) -> bool:
    wraps = method.short == "__call__" or ("factory" in method.marks and method.short[0] != "_")
    names = [each.name for each in method.parameters[1:]]
    return wraps and len(names) == 1 and names[0] in ("f", "fn", "func", "function", "view")


def serves(cls: Symbol) -> bool:
    """Whether it is built with no request and then handed one, as a view's mixin is not."""
    if cls.refs or cls.short.endswith("Mixin") or {"get", "post", "dispatch"} & cls.members.keys():
        return False
    public = filter(is_public, cls.members.values())
    return any("async" in each.marks and any(map(is_request, each.parameters)) for each in public)
