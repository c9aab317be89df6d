import threading
from concurrent.futures import ThreadPoolExecutor

from behave import given, then, when

from ringfence import PromptCache, RequestContext, cached_prompt


class App:
    def __init__(self):
        self.cache, self.rules, self.builds = PromptCache(), "v1", 0
        self.building, self.finish = threading.Event(), threading.Event()

    @cached_prompt
    def base_prompt(self):
        self.builds += 1
        text = f"Rules {self.rules}"
        self.building.set()
        assert self.finish.wait(30)
        return text

    def request(self):
        with RequestContext(prompt_cache=self.cache):
            return self.base_prompt()


@given("a prompt cache that several requests share")
def shared_cache(context):
    context.app = App()


@when("{count:d} requests on their own threads ask for the base prompt while it is being built")
def concurrent_misses(context, count):
    app = context.app
    with ThreadPoolExecutor(count) as pool:
        asked = [pool.submit(app.request) for _ in range(count)]
        while app.cache.stats.hits + app.cache.stats.misses < count:
            assert not app.finish.wait(0.001)
        app.finish.set()
    context.prompts = [future.result() for future in asked]


@then("the base prompt was built {count:d} time")
def built(context, count):
    assert context.app.builds == count


@then('each of those requests got the prompt "{text}"')
def all_got(context, text):
    assert set(context.prompts) == {text}


@when("the rules change and the prompt is invalidated while it is being built")
def overtake(context):
    app = context.app
    with ThreadPoolExecutor(1) as pool:
        pool.submit(app.request)
        assert app.building.wait(30)
        app.rules = "v2"
        app.cache.invalidate(app.base_prompt)
        app.finish.set()


@then('the next request gets the prompt "{text}"')
def next_gets(context, text):
    assert context.app.request() == text
