from tempfile import TemporaryDirectory

import pytest
from behave import given, then, when

from ringfence import Agent, RequestContext, ToolCall
from ringfence.documents import Documents
from ringfence.errors import ConflictError
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store


class Office:
    """Ada's documents, in an SQLite file."""

    def __init__(self, context):
        folder = TemporaryDirectory()
        context.add_cleanup(folder.cleanup)
        context.add_cleanup(lambda: self.store.close())
        self.url, self.ids = f"sqlite:///{folder.name}/state.db", {}
        self.ada = RequestContext(owner="ada")
        self.open()

    def open(self):
        self.store = open_store(self.url)
        self.documents = Documents(self.store)
        self.plans = PlanLifecycle(self.store, self.documents, Agent())

    def agent(self, step):
        return Agent(tools=[self.documents], model=ScriptedModel([step, "Done."]))

    def run(self, step, owner="ada", title=None):
        with RequestContext(owner=owner, document=self.ids.get(title)):
            self.answer = self.agent(step).run_sync("Go").messages[-2].content

    def get(self, title, version=None):
        return self.documents.get(self.ada, self.ids[title], version=version)

    def change(self, title, text):
        self.documents.update(self.ada, self.ids[title], text, version=self.get(title).version)


@given('Ada keeps the document "{title}" with the text "{text}"')
def keep(context, title, text):
    if "office" not in context:
        context.office = Office(context)
    office = context.office
    office.ids[title] = office.documents.create(office.ada, title, text).id


@when('an agent on the document "{title}" replaces "{find}" with "{replace}"')
def edit(context, title, find, replace):
    context.office.run(ToolCall("edit_document", {"find": find, "replace": replace}), title=title)


@when('Ada changes the document "{title}" to "{text}" while an agent is rewriting it')
def overtake(context, title, text):
    def rewrite(request):
        context.office.change(title, text)
        return ToolCall("update_document", {"content": "the agent's text"})

    context.office.run(rewrite, title=title)


@when('Ada changes the document "{title}" to "{text}" by hand')
def change(context, title, text):
    context.office.change(title, text)


@when("Bob's agent asks to open Ada's document \"{title}\"")
def open_as_bob(context, title):
    context.office.run(ToolCall("open_document", {"id": context.office.ids[title]}), owner="bob")


@then('the document tool answers "{words}"')
def answers(context, words):
    assert words in context.office.answer, context.office.answer


@then('Ada\'s document "{title}" says "{text}"')
def says(context, title, text):
    assert context.office.get(title).content == text


@then('version {version:d} of Ada\'s document "{title}" still says "{text}"')
def said(context, version, title, text):
    assert context.office.get(title, version).content == text


@then('Ada\'s document "{title}" is at version {version:d}')
def is_at(context, title, version):
    assert context.office.get(title).version == version


@given('an agent has drafted a plan for "{title}" that replaces "{find}" with "{replace}"')
def drafted(context, title, find, replace):
    office = context.office
    agent = office.agent(ToolCall("edit_document", {"find": find, "replace": replace}))
    plans = PlanLifecycle(office.store, office.documents, agent)
    with office.ada.child(document=office.ids[title]) as ctx:
        office.plan = plans.execute(ctx, plans.create(ctx, "Fix the spelling").id).id


@when("the plan's worker restarts")
def restart(context):
    context.office.store.close()
    context.office.open()


@when("Ada applies the drafted plan twice")
def apply_twice(context):
    for _ in range(2):
        context.office.plans.apply(context.office.ada, context.office.plan)


@when("Ada cancels the drafted plan")
def cancel(context):
    context.office.plans.cancel(context.office.ada, context.office.plan)


@then("applying the drafted plan is a conflict")
def conflict(context):
    with pytest.raises(ConflictError):
        context.office.plans.apply(context.office.ada, context.office.plan)


@then('the plan\'s diff removes "{old}" and adds "{new}"')
def diff(context, old, new):
    lines = context.office.plans.diff(context.office.ada, context.office.plan).splitlines()
    assert {f"-{old}", f"+{new}"} <= set(lines), lines
