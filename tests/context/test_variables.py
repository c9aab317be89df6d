import asyncio
import contextvars
import threading
from collections import deque
from contextlib import ExitStack

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ringfence import RequestContext, RequestVar, active_document, current_context
from ringfence.errors import ContextClosedError, NoContextError, NotFoundError, UsageError
from tests.support import Overlap, in_threads


async def test_a_write_in_a_task_or_thread_reaches_the_rest_of_the_context():
    async def write():
        active_document.set("from a task")

    with RequestContext() as ctx:
        await asyncio.create_task(write())
        assert ctx.document == "from a task"
        await asyncio.to_thread(active_document.set, "from a thread")
        assert ctx.document == "from a thread"


async def test_an_override_covers_only_its_task_and_what_that_starts():
    inside, checked = asyncio.Event(), asyncio.Event()

    async def overriding():
        with active_document.override("mine"):
            active_document.set("still mine")
            inside.set()
            await checked.wait()
            return await asyncio.to_thread(active_document.get)

    with RequestContext(document="ours") as ctx:
        task = asyncio.create_task(overriding())
        await inside.wait()
        assert ctx.document == ctx.child().document == "ours"
        checked.set()
        assert await task == "still mine"
        assert ctx.document == "ours"


def test_an_override_left_from_another_context_does_not_raise():
    with RequestContext(document="d") as ctx:
        override = active_document.override("x")
        contextvars.copy_context().run(override.__enter__)
        override.__exit__(None, None, None)
        assert ctx.document == "d"


def test_a_factory_makes_one_value_for_each_context():
    notes = RequestVar("notes", factory=list)
    with RequestContext() as ctx:
        notes.get().append("parent")
        assert notes.get(ctx=ctx.child()) == []
        assert notes.get() == ["parent"]


def test_a_shared_variable_has_one_value_made_in_the_root():
    handle = RequestVar("handle", factory=current_context, shared=True)
    with RequestContext() as root, root.child() as child:
        assert handle.get() is root
        handle.set("from the child")
        assert handle.get(ctx=root) == "from the child"
        with handle.override("for now"), child.child():
            assert handle.get() == "for now"
        with pytest.raises(UsageError, match="whole request"):
            child.child(values={handle: 1})
    assert handle.get(ctx=RequestContext(values={handle: 2}).child()) == 2


def test_racing_first_reads_run_the_factory_once():
    overlap, ctx = Overlap(), RequestContext()
    var = RequestVar("var", factory=lambda: overlap.meet() or object())
    first, second = in_threads(lambda: var.get(ctx=ctx), lambda: var.get(ctx=ctx))
    assert first is second
    assert not overlap.happened


def test_racing_updates_from_two_children_both_count():
    overlap, ctx = Overlap(), RequestContext()
    count = RequestVar("count", default=0, shared=True)

    def bump():
        return count.update(lambda n: overlap.meet() or n + 1, ctx=ctx.child())

    assert sorted(in_threads(bump, bump)) == [1, 2]
    assert count.get(ctx=ctx) == 2


def test_a_set_cannot_land_inside_an_update():
    ctx, var = RequestContext(), RequestVar("var", default="")
    setter = threading.Thread(target=lambda: var.set("set later", ctx=ctx))
    var.update(lambda old: setter.start() or setter.join(0.1) or "updated", ctx=ctx)
    setter.join()
    assert var.get(ctx=ctx) == "set later"


@pytest.mark.parametrize("default", [[], {}, set(), bytearray(), deque()])
def test_a_mutable_default_is_refused(default):
    with pytest.raises(UsageError, match=f"factory={type(default).__name__}"):
        RequestVar("var", default=default)


def test_other_mistakes_name_the_variable():
    var = RequestVar("colour")
    assert repr(var) == "RequestVar('colour')"
    with pytest.raises(NoContextError, match="colour was read outside a request"):
        var.get()
    with pytest.raises(NoContextError, match="colour was set"):
        var.set(1)
    with pytest.raises(NotFoundError, match="colour has no value"):
        var.get(ctx=RequestContext())
    with pytest.raises(UsageError, match="Keep one"):
        RequestVar("colour", default=1, factory=int)


PLAIN, SHARED = RequestVar("plain", default=0), RequestVar("shared", default=0, shared=True)
variables, picks = st.sampled_from([PLAIN, SHARED]), st.integers(0, 20)


class Node:
    """The reference: a context as plain dicts."""

    def __init__(self, ctx, parent=None, value=0):
        self.ctx, self.parent, self.closed = ctx, parent, False
        self.root = parent.root if parent else self
        # The last of each list is what is seen: the value, then its overrides.
        self.layers = {PLAIN: [value], SHARED: parent.layers[SHARED] if parent else [0]}

    def is_closed(self):
        return self.closed or (self.parent is not None and self.parent.is_closed())


class Contexts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.nodes, self.overrides = [Node(RequestContext())], []

    def open_node(self, pick):
        if not (nodes := [node for node in self.nodes if not node.is_closed()]):
            self.request()
            return self.nodes[-1]
        return nodes[pick % len(nodes)]

    @rule()
    def request(self):
        self.nodes.append(Node(RequestContext()))

    @rule(pick=picks)
    def child(self, pick):
        node = self.open_node(pick)
        self.nodes.append(Node(node.ctx.child(), node, node.layers[PLAIN][-1]))

    @rule(pick=picks, var=variables, value=st.integers())
    def set(self, pick, var, value):
        node = self.open_node(pick)
        var.set(value, ctx=node.ctx)
        node.layers[var][-1] = value

    @rule(pick=picks, var=variables, value=st.integers())
    def override(self, pick, var, value):
        node, stack = self.open_node(pick), ExitStack()
        stack.enter_context(var.override(value, ctx=node.ctx))
        node.layers[var].append(value)
        stack.callback(node.layers[var].pop)
        self.overrides.append(stack)

    @precondition(lambda self: self.overrides)
    @rule()
    def end_override(self):
        self.overrides.pop().close()

    @rule(pick=picks)
    def close(self, pick):
        node = self.open_node(pick)
        node.ctx.close()
        node.closed = True

    @invariant()
    def agrees(self):
        for node in self.nodes:
            for var, layers in node.layers.items():
                if node.is_closed():
                    with pytest.raises(ContextClosedError):
                        var.get(ctx=node.ctx)
                else:
                    with node.ctx.bind():
                        assert var.get() == layers[-1]

    def teardown(self):
        while self.overrides:
            self.end_override()


TestAgainstAReference = Contexts.TestCase
TestAgainstAReference.settings = settings(max_examples=30, stateful_step_count=30)


@pytest.mark.filterwarnings("ignore:An override of")
def test_a_generator_that_is_collected_late_ends_only_its_own_override():
    def suspended():
        with active_document.override("the generator's"):
            yield

    with RequestContext(document="base"):
        next(generator := suspended())
        with active_document.override("later"), active_document.override("latest"):
            generator.close()
            assert active_document.get() == "latest"
        assert active_document.get() == "base"
