"""Finds a missing lock without a race, whose window may be one bytecode wide."""

import sys


def watch(instance, *names):
    """A list that names each function which touches these attributes without `_lock`."""
    unlocked, lock = [], instance._lock
    held = getattr(lock, "_is_owned", None) or lock.locked

    class Watched(type(instance)):
        def __getattribute__(self, name):
            if name in names and not held():
                unlocked.append(sys._getframe(1).f_code.co_name)
            return super().__getattribute__(name)

    instance.__class__ = Watched
    return unlocked
