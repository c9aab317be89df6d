import re

from behave import then, when

from ringfence.errors import IsolationError
from ringfence.testing import check_isolation
from tests.testing import apps


@when("check_isolation runs the {version} version of the {app} app")
@when('check_isolation runs the {version} version of the {app} app, allowing "{store}"')
def check(context, version, app, store="REGISTRY"):
    context.caught = None
    try:
        work = getattr(apps, f"{version}_{app.replace(' ', '_')}")
        check_isolation(work, allow=[f"{apps.__name__}.{store}"])
    except (IsolationError, KeyError) as error:
        context.caught = error


@then('the check fails, and names "{holder}" and the requests involved')
def fails(context, holder):
    line = rf"{apps.__name__}\.{holder} still holds the .* of requests? \d"
    assert re.search(line, str(context.caught)), context.caught


@then("the check fails with the app's own KeyError")
def raises(context):
    assert isinstance(context.caught, KeyError), context.caught


@then("the check passes")
def passes(context):
    assert context.caught is None, context.caught
