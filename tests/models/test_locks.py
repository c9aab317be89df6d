"""Each lock keeps a second thread out while the first is inside."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ringfence.errors import ModelError
from ringfence.models import ScriptedModel
from ringfence.models.client import admission
from ringfence.models.client.admission import Gate, Gates
from ringfence.models.failures import Failure
from ringfence.models.names import ModelNames
from tests.models.asking import ask


class Intruder:
    """Notes the watched calls during which another thread could have taken the lock."""

    def __init__(self, lock):
        self.lock, self.seen, self.open = lock, set(), set()

    def _gets_in(self):
        if taken := self.lock.acquire(blocking=False):
            self.lock.release()
        return taken

    def watching(self, call, name):
        def watched(*args):
            self.seen.add(name)
            with ThreadPoolExecutor(1) as other:
                if other.submit(self._gets_in).result():
                    self.open.add(name)
            return call(*args)

        return watched

    def watch(self, kind, *names):
        return type(kind.__name__, (kind,), {n: self.watching(getattr(kind, n), n) for n in names})


async def test_a_gate_changes_its_pace_and_its_watchers_alone():
    gate, paced = Gate(), ("hold", "delay", "start", "accepted", "refused", "end")
    intruder = Intruder(gate._lock)
    gate._pace = intruder.watch(admission.Pace, *paced)()
    gate._watchers = intruder.watch(set, "add", "discard")()

    async def attempt():
        if "refused" not in intruder.seen:
            raise Failure.of_response(429, {}, b"")

    await gate.send(attempt, 1, None)
    gate.hold(0.2)
    await gate.send(attempt, 1, None)
    assert (intruder.seen, intruder.open) == ({*paced, "add", "discard"}, set())


def test_one_key_gets_one_gate(monkeypatch):
    gates = Gates(None)
    intruder = Intruder(gates._lock)
    monkeypatch.setattr(admission, "Gate", intruder.watching(Gate, "made"))
    assert gates.get("key") is gates.get("key")
    assert (intruder.seen, intruder.open) == ({"made"}, set())


async def test_names_are_not_added_while_they_are_listed():
    names = ModelNames()
    intruder = Intruder(names._lock.get())
    names._models = intruder.watch(dict, "values")()
    await names.aclose()
    assert (intruder.seen, intruder.open) == ({"values"}, set())


async def test_two_runs_never_take_one_retry_of_a_script():
    model = ScriptedModel([ModelError("429"), "Done."])
    intruder = Intruder(model._attempts._lock)
    model._attempts._failed = intruder.watch(list, "append", "remove")()
    with pytest.raises(ModelError):
        await ask(model)
    assert (await ask(model)).message.content == "Done."
    assert (intruder.seen, intruder.open) == ({"append", "remove"}, set())
