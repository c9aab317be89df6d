"""`--ringfence-no-pollution`, on a project that uses nothing else of ringfence."""

import re
import textwrap
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence.errors import UsageError
from ringfence.testing.plugin.pollution import Pollution
from ringfence.testing.state.project import Project

OPTION = "--ringfence-no-pollution"
SHUFFLED = ("-p", "xdist", "-p", "pytest_randomly", "-n", "2", "--randomly-seed=7")
STATE = """
import collections, contextvars, dataclasses, datetime, enum, functools, io, itertools, logging
import argparse, array, asyncio, configparser, queue, threading, types, weakref
import cachetools, flask, httpx, pydantic, starlette.applications, tenacity

count, names, table, tags = 0, [], {"a": {"b": [1]}, (1, object()): 2}, {"x"}
day, ids, raw, text = datetime.date(2020, 1, 1), itertools.count(), bytearray(), io.StringIO()
line, local, space = queue.Queue(), threading.local(), types.SimpleNamespace(a=1)
user, view = contextvars.ContextVar("user"), types.MappingProxyType({"a": []})
site, ttl, log = flask.Flask("app"), cachetools.TTLCache(9, 99), logging.getLogger("app")
weak, plugins, hits, metrics = weakref.WeakSet(), {}, 0, []
bound = functools.partial(print, [])
api, client = starlette.applications.Starlette(), httpx.Client(verify=False)
client.headers.clear()
pending, done = ['job'], []
levels = array.array('b', b'z')
jobs, ready, tally = asyncio.Queue(), asyncio.Event(), collections.defaultdict(int)
by_day, keys = {day: 1}, {"key": pydantic.SecretStr("k"), "lock": threading.Lock()}
other_client, secret, csv = httpx.Client(verify=False), pydantic.SecretStr("k"), None

class Runner:
    runs, total = [], 0
    def __init__(self): self.recent = collections.deque()
    def go(self): pass
    @staticmethod
    def remember(value, seen=[]): seen.append(value)

class Child(Runner):
    @classmethod
    def make(cls): pass

@dataclasses.dataclass(slots=True)
class Slotted:
    level: int = 0

class Settings(pydantic.BaseModel, extra="allow"):
    debug: bool = False
    _token: str = "a"

@dataclasses.dataclass(frozen=True)
class Key:
    n: int

class Touchy:
    __hash__ = object.__hash__
    def __eq__(self, other): raise ValueError

class Color(enum.Flag):
    RED, BLUE = 1, 2

class Lazy:
    def __getattribute__(self, name): raise SystemExit("the check ran an object's code")

def counter():
    n = 0
    def more():
        nonlocal n
        n += 1
    return more

@functools.cache
def load(name): return name

runner, slotted, settings, lazy, more = Runner(), Slotted(), Settings(), Lazy(), counter()
peek, child = Runner().go, Child()
bounded, unbounded = functools.lru_cache(lambda: {}), functools.cache(lambda: {})
warm = functools.cache(lambda: 1)
bounded(), unbounded(), warm()
routes = {Key(1): [], (Key(2), 1): 2, frozenset([Key(3)]): 3}
known, by_key, color = {Key(1), Key(2)}, {Key(1): 1}, Color.RED
steps, ranks = collections.OrderedDict(a=1, b=2), collections.OrderedDict.fromkeys(known)
recent, touchy = cachetools.LRUCache(9), {Touchy(): 1}
recent.update(a=1, b=2)
options = {"wait": httpx.Timeout(1), "span": range(2), "form": logging.Formatter()}
form, wait = logging.Formatter(), httpx.Timeout(1)
args, ini, fetch = argparse.Namespace(a=1), configparser.ConfigParser(), tenacity.retry(lambda: 1)
names_of = {"self": lambda: 0}
names_of["cycle"] = names_of
"""
DIRTY = {
    "state.count += 1": "count went from 0 to 1",
    "names.append(1)": "names[0] was added",
    "state.table['a']['b'][0] = 2": "table['a']['b'][0] went from 1 to 2",
    "state.names_of['me'] = state.names_of.pop('self')": "names_of['me'] was added",
    "state.done.append(state.pending.pop())": "done[0] was added",
    "state.client.cookies.set('a', 'b')": "client._cookies.jar._cookies[''] was added",
    "state.counter.__defaults__ = (1,)": "counter.__defaults__ went from None to (1)",
    "state.tags.clear()": "tags['x'] was removed",
    "state.new = None": "new was added",
    "state.day = state.day.replace(day=2)": "day was replaced",
    "state.levels[0] = 97": "levels.tobytes() went from b'z' to b'a'",
    "next(state.ids)": "ids.next went from 'count(0)' to 'count(1)'",
    "state.raw.append(97)": "raw.bytes went from b'' to b'a'",
    "state.text.write('a')": "text.getvalue() went from '' to 'a'",
    "state.line.put(1)": "line.queue[0] was added",
    "state.local.who = 1": "local.who was added",
    "state.space.a = True": "space.a went from 1 to True",
    "state.user.set('ada')": "user.get() went from None to 'ada'",
    "state.view['a'].append(1)": "view.mapping['a'][0] was added",
    "state.bound.args[0].append(1)": "bound.args[0][0] was added",
    "state.site.config['TESTING'] = True": "site.config['TESTING'] went from False to True",
    "state.api.state.user = 'ada'": "api.state._state['user'] was added",
    "state.client.headers['a'] = 'b'": "client._headers._list[0] was added",
    "state.ttl['a'] = 1": "ttl._Cache__data['a'] was added",
    "state.Runner.runs.append(1)": "Runner.runs[0] was added",
    "state.Runner.__init__ = lambda self: None": "Runner.__init__ was replaced",
    "state.Runner.remember(1)": "Runner.remember.__func__.__defaults__[0][0] was added",
    "state.runner.recent.append(1)": "runner.recent[0] was added",
    "state.peek.__self__.recent.append(1)": "peek.__self__.recent[0] was added",
    "state.slotted.level = 1": "slotted.level went from 0 to 1",
    "state.settings.debug = True": "settings.debug went from False to True",
    "state.more()": "more.<closure>.n went from 0 to 1",
    "state.load('a')": "load.cache_info().currsize went from 0 to 1",
    "state.bounded()['a'] = 1": "bounded.__call__()['a'] was added",
    "state.unbounded()['a'] = 1": "unbounded.__call__()['a'] was added",
    "state.jobs.put_nowait(1)": "jobs._queue[0] was added",
    "state.ready.set()": "ready.is_set() went from False to True",
    "state.tally['b'] += 1": "tally['b'] was added",
    "state.secret = type(state.secret)('other')": "secret was replaced",
    "state.settings._token = 'b'": "settings._token went from 'a' to 'b'",
    "state.settings.more = 1": "settings.more was added",
    "state.steps.move_to_end('a')": "steps was reordered",
    "state.by_key = {state.Key(1): 2}": "by_key[<Key>] went from 1 to 2",
    "state.known = {state.Key(1), state.Key(3)}": "known[<Key>] was added",
    "state.touchy = {state.Touchy(): 1}": "touchy[<Touchy>] was added",
    "state.color = state.Color.BLUE": "color._name_ went from 'RED' to 'BLUE'",
    "state.form = state.logging.Formatter('%(name)s')": "form was replaced",
    "state.wait = state.httpx.Timeout(2)": "wait was replaced",
    "state.args.a = 2": "args.a went from 1 to 2",
    "state.ini['a'] = {}": "ini._sections['a'] was added",
}
CLEAN = (
    "monkeypatch.setattr(state, 'count', -1); monkeypatch.delitem(state.table, 'a')",
    "state.table['z'] = 1; del state.table['z']",
    "state.table = dict(reversed(state.table.items())); state.runner = copy.deepcopy(state.runner)",
    "state.day = copy.deepcopy(state.day); state.log.warning('a'); state.weak.add(Kept)",
    "state.runner.go = state.runner.go",  # What an older monkeypatch leaves.
    "state.runner.runs = state.runner.runs; ~state.Color.RED",
    "state.Color(3); copy.copy(state.slotted); state.Runner.__annotations__; warnings.warn('a')",
    "state.site.test_client().get('/'); state.Settings.model_json_schema()",
    "state.Child.go = state.Child.go; state.Child.total = state.Child.total",
    "state.child.make = state.child.make; state.child.remember = state.child.remember",
    "state.warm.cache_clear()",
    "state.tally['a']",
    "state.by_day = copy.deepcopy(state.by_day)",
    "state.routes, state.ranks = copy.deepcopy((state.routes, state.ranks))",
    "state.known = copy.deepcopy(state.known)",
    "state.options, state.settings = copy.deepcopy((state.options, state.settings))",
    "state.recent['a']; state.fetch()",
    "state.keys = {'key': copy.copy(state.keys['key']), 'lock': state.threading.Lock()}",
    "c = state.other_client; old = c.headers.copy(); c.headers['a'] = 'b'; c.headers = old",
    "exec('import csv; from json import dumps', vars(state))",
    "import app.plugin; assert state.plugins",
    "monkeypatch.setattr(state, 'count', -1); import app.other",
    "state.hits += 1; state.Runner.total += 1; noisy.seen.append(1); state.metrics.append(1)",
)
SUITE = """
import copy, warnings, pytest
from app import noisy, state
from app.state import metrics, names
class Kept: pass

@pytest.mark.parametrize("n", range(%d))
def test_dirty(n): exec(%r[n])

@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n", range(%d))
def test_clean(n, monkeypatch): exec(%r[n])

def test_first_import():
    from app import late
    late.seen.append(1)
"""


@pytest.fixture
def project(tmp_path):
    def write(**files):
        for name, text in files.items():
            path = tmp_path / ("pyproject.toml" if name == "settings" else f"app/{name}.py")
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))

    write(__init__="", settings="")
    (tmp_path / "conftest.py").write_text(  # So that coverage sees the check at work.
        "import operator\nfrom ringfence.testing.plugin import pollution\n"
        "pollution.untraced = operator.call"
    )
    return write


def findings(output):
    """For each test that failed, its lines."""
    parts = re.split(r"^_+ (.+?) _+$", output.partition("short test summary")[0], flags=re.M)[1:]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {name: re.findall(r"^  - (.*)", text, re.M) for name, text in pairs}


@pytest.mark.parametrize("options", [(), SHUFFLED])
def test_each_kind_of_change_fails_its_own_test_by_name_in_any_order(run, project, options):
    allowed = ["app.state.hits", "app.state.Runner.total", "app.state.metrics", "app.noisy", "a.b"]
    project(
        state=STATE,
        settings=f"[tool.ringfence]\npollution-allow = {allowed}\nother = 1",
        plugin="from app import state\nstate.plugins['one'] = 1",
        other="from app import plugin",
        late="seen = []",
        noisy="seen = []",
    )
    counts, output = run(SUITE % (len(DIRTY), [*DIRTY], len(CLEAN), CLEAN), OPTION, *options)
    found = findings(output)
    assert counts == {"passed": len(CLEAN), "failed": len(DIRTY) + 1}
    assert found["test_first_import"] == ["app.late.seen[0] was added"]
    for number, line in enumerate(DIRTY.values()):
        assert f"app.state.{line}" in found[f"test_dirty[{number}]"]


def test_an_object_that_holds_its_own_method_may_be_restored_with_a_copy(run, project):
    project(state=STATE)
    source = """
        import copy
        from app import state
        spare = copy.deepcopy(state.runner)

        def test_patched_and_set_back(): state.runner.go = state.runner.go
        def test_copied(): state.runner = copy.deepcopy(state.runner)
        def test_an_earlier_copy(): state.runner = spare
        def test_another_method(): state.peek = state.peek.__self__.__init__
    """
    counts, output = run(source, OPTION)
    assert counts == {"passed": 3, "failed": 1}
    assert findings(output) == {"test_another_method": ["app.state.peek.__func__ was replaced"]}


def test_a_test_may_undo_part_of_a_change_or_an_allowed_one(run, project):
    project(state="level, table = 0, {'a': [], 'b': []}")
    source = """
        import pytest
        from app import state

        def test_bad(): state.table["a"].append(1), state.table["b"].append(1)
        def test_clears_its_part(): state.table["a"].clear()
        def test_bad_inside(): state.table["b"][0] = 2

        @pytest.mark.allow_pollution
        def test_allowed(): state.level = 1
        def test_resets(): state.level = 0
    """
    assert list(findings(run(source, OPTION)[1])) == ["test_bad", "test_bad_inside"]


def test_a_reload_must_leave_the_settings_as_they_were(run, project):
    config = """
        import datetime, enum, os
        MODE, started = os.getenv("APP_MODE"), datetime.datetime.now()
        class Job:
            mode, hosts = MODE, [MODE] * bool(MODE)
            def __init__(self): self.options = {"mode": MODE}
        Color = enum.Enum("Color", "RED")
        job, names, kinds = Job(), {Color.RED: "red"}, {Job}
    """
    project(config=config, plugin="from app import config\nconfig.names['job'] = config.Job")
    source = """
        from importlib import reload
        from app import config

        def test_reloads_again(monkeypatch):
            monkeypatch.setenv("APP_MODE", "a"), reload(config), monkeypatch.undo(), reload(config)
        def test_reloads_and_imports(): reload(config); import app.plugin
        def test_puts_the_old_objects_back():
            old = vars(config).copy()
            reload(config), vars(config).update(old)
        def test_bad(monkeypatch): monkeypatch.setenv("APP_MODE", "b"), reload(config)
        def test_puts_it_right(): reload(config)
        def test_bad_later(): config.kinds.clear()
    """
    assert findings(run(source, OPTION)[1]) == {
        "test_bad": [
            "app.config.MODE went from None to 'b'",
            "app.config.Job.mode went from None to 'b'",
            "app.config.Job.hosts[0] was added",
            "app.config.job.options['mode'] went from None to 'b'",
        ],
        "test_bad_later": ["app.config.kinds[<type>] was removed"],
    }


def test_a_module_is_still_watched_after_a_test_imports_a_copy_of_it(run, tmp_path):
    (tmp_path / "flat.py").write_text("level = 0\nclass Job: pass")
    source = """
        import sys, flat
        job = flat.Job()
        job.name = 'a'
        def test_copy(monkeypatch): monkeypatch.delitem(sys.modules, "flat"), __import__("flat")
        def test_bad(): flat.level = 1
        def test_repeats_the_change(): flat.level = 1
        def test_forgets_the_module(): del sys.modules["flat"]
    """
    assert findings(run(source, OPTION)[1]) == {"test_bad": ["flat.level went from 0 to 1"]}


def test_djangos_settings_are_watched_but_not_its_own_records(run, project):
    project(config="MODE = 'a'; DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}")
    source = """
        import os, django
        os.environ["DJANGO_SETTINGS_MODULE"] = "app.config"
        from django import dispatch, test
        from django.conf import settings
        settings.DATABASES["default"]["NAME"] = ":memory:"
        django.setup()
        saved = dispatch.Signal()

        class TestCase(test.TestCase):
            def test_good(self): pass
            @test.override_settings(MODE="b")
            def test_override(self): pass

        def test_dead_receiver(): saved.connect(lambda **_: None)
        def test_bad(): settings.MODE = "b"
    """
    counts, output = run(source, OPTION)
    assert counts == {"passed": 3, "failed": 1}
    assert "settings._wrapped.MODE went from 'a' to 'b'" in findings(output)["test_bad"][0]


def test_the_first_query_may_add_a_backref(run, project):
    models = """
        from sqlalchemy import Column, ForeignKey, Integer, orm
        class Base(orm.DeclarativeBase): pass
        class User(Base):
            __tablename__, id = "user", Column(Integer, primary_key=True)
            notes = orm.relationship("Note", backref="user")
        class Note(Base):
            __tablename__, id = "note", Column(ForeignKey("user.id"), primary_key=True)
    """
    project(models=models)
    source = "from app.models import Note\ndef test_it(): assert Note().user is None"
    assert run(source, OPTION)[0] == {"passed": 1}


def test_the_first_import_of_a_module_that_pytest_rewrites_is_excused(run, project):
    project(
        state="seen = []", test_shared="from app import state, late\nstate.seen += [1]", late=""
    )
    assert run("def test_it(): import app.test_shared", OPTION, "test_sample.py")[0] == {
        "passed": 1
    }


def test_fixtures_markers_and_tests_that_put_things_right(run, project):
    project(state="mode, level, seen = 'plain', 0, []", late="")
    source = """
        import unittest, pytest
        from app import state

        @pytest.fixture(scope="module", params=["a", "b"])
        def wide(request):
            state.mode = request.param
            yield
            state.mode, state.level = "plain", 0

        @pytest.fixture
        def careless(): state.seen.append(1)

        def test_under_a_wide_fixture(wide): assert state.mode != "plain"
        def test_bad_fixture(careless): pass
        def test_puts_it_right(): state.seen.clear()
        def test_bad_again(): state.seen.append(2)

        def test_bad_before_an_import():
            state.level = 5
            import app.late

        @pytest.mark.allow_pollution
        def test_allowed(): state.level = 6
        def test_after_the_allowed(): pass

        def test_bad_and_failing():
            state.level = 7
            assert 0, "its own failure"

        def test_bad_many():
            for n in range(25): setattr(state, f"v{n}", n)

        class TestCase(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.shared = []
            def test_good(self): self.mine = 1
            def test_bad_class(self): self.shared.append(1)

        def test_bad_though_the_wide_teardown_hides_it(): state.level = 8
    """
    counts, output = run(source, OPTION)
    assert counts == {"passed": 6, "failed": 7}
    assert all("test_bad" in name and lines for name, lines in findings(output).items())
    assert re.search("its own failure(?s:.*)level went from 6 to 7(?s:.*)and 5 more", output)


def test_an_installed_package_is_watched_if_named_and_another_runner_gets_an_error(run, tmp_path):
    (installed := tmp_path / "env/site-packages").mkdir(parents=True)
    for name in ("mine", "theirs"):
        (installed / f"{name}.py").write_text("seen = []")
    (tmp_path / "pyproject.toml").write_text('[tool.ringfence]\npollution-packages = ["mine"]')
    (tmp_path / "conftest.py").write_text("def pytest_runtest_protocol(): pass")
    source = """
        import mine, theirs
        def test_it(): mine.seen.append(1), theirs.seen.append(1)
    """
    counts, output = run(source, OPTION, "-o", f"pythonpath={installed}")
    assert counts == {"passed": 1, "error": 1}
    assert list(findings(output).values()) == [["mine.seen[0] was added"]]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("[tool.ringfence]\npollution-alow = []", "Use pollution-allow or"),
        ("[tool.ringfence]\npollution-allow = 'app'", "a list of dotted names"),
        ("[tool]\nringfence = 1", "Cannot read"),
    ],
)
def test_bad_settings_are_refused(tmp_path, text, why):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(pytest.UsageError, match=why):
        Pollution(SimpleNamespace(rootpath=tmp_path / "tests"))


def test_with_no_settings_file_the_root_is_the_project(tmp_path):
    project = Project.at(tmp_path)
    assert project.owns("app", str(tmp_path / "app.py"))
    assert not project.owns("app", str(tmp_path.parent / "app.py"))


PIECES = ("[tool.ringfence]\n", "[[tool]]\n", "tool", "pollution-allow", "pollution-packages", "=")
PIECES += ('["app"]', "[1]", '[""]', "{}", "1", "\n", "\ufeff", "\0")


def test_any_settings_file_is_read_or_refused(tmp_path):
    @given(st.binary() | st.lists(st.sampled_from(PIECES)).map(lambda p: "".join(p).encode()))
    def check(data):
        (tmp_path / "pyproject.toml").write_bytes(data)
        with suppress(UsageError):
            assert Project.at(tmp_path).owns("app", str(tmp_path / "app.py"))

    check()


@pytest.mark.parametrize("step", ["setup", "_pause", "_resume", "_settle"])
def test_another_threads_import_waits_while_the_picture_changes(request, tmp_path, step):
    check = Pollution(SimpleNamespace(rootpath=tmp_path, add_cleanup=request.addfinalizer))
    check._watching, check._excusing = True, int(step == "_resume")
    importer, waited = threading.Thread(target=check._pause), []

    def look():
        if threading.current_thread() is not importer:
            importer.start()
            importer.join(0.1)
            waited.append(importer.is_alive())
        return {}

    check._advance = check._refresh = look
    item = SimpleNamespace(get_closest_marker=lambda name: None)
    next(check.pytest_runtest_setup(item)) if step == "setup" else getattr(check, step)()
    importer.join(30)
    assert waited == [True]
