from contextlib import ExitStack

from ringfence._runtime.forks import PerProcess
from ringfence.durable.watchers import LOOKS, Watchers
from ringfence.store.inner import Key


async def test_a_crowd_of_one_owners_readers_looks_less_often_and_others_do_not(monkeypatch):
    watchers, pauses = Watchers(), []
    with ExitStack() as stack:
        keys = [*(Key("ada", "run", str(n)) for n in range(2 * LOOKS)), Key("bo", "run", "1")]
        *_, ada, bo = (stack.enter_context(watchers.watch(key)) for key in keys)
        later = ada.loop.call_later
        monkeypatch.setattr(ada.loop, "call_later", lambda s, fn: pauses.append(s) or later(0, fn))
        await ada.next(lively=True)
        await bo.next(lively=True)
        monkeypatch.undo()
    assert pauses == [2, 0.04]
    assert watchers._tables.get()[1:] == ({}, {})


async def test_the_readers_are_listed_only_under_their_lock():
    class Table(dict):
        def __setitem__(self, key, watches):
            locked.append(lock.locked())
            super().__setitem__(key, watches)

    watchers, locked = Watchers(), []
    lock, _, crowds = watchers._tables.get()
    watchers._tables = PerProcess(lambda: (lock, Table(), crowds))
    with watchers.watch(Key("ada", "run", "1")):
        pass
    assert locked == [True, True]
