"""Severity: how much is known that the place is shared, and that the value is one request's."""

from dataclasses import dataclass

from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import NEAR
from ringfence.audit.flow.phases import Caller


@dataclass(frozen=True, slots=True)
class Signs:
    life: Life
    for_users: bool  # Nothing in the project makes the object.
    shareable: bool  # Nothing in its class says that each use has its own.
    caller: Caller
    distance: int  # How far the value came.
    personal: bool  # It identifies someone.
    setting: bool  # It is an option or a listener, which an unseen caller most likely gives once.
    waits: bool  # The request awaits, and then reads it back.
    reused: bool  # The request reads it back.
    handed: bool  # It does so in another function.
    read: bool  # Another request could read it.
    working: bool  # The writer does a piece of work, and is no mere setter.
    staged: bool  # The writer readies the object for another method's work.
    merged: bool  # It writes through a local name, as if that were a copy.
    buffered: bool  # It is added to a text that the writer goes on to read.
    stacked: bool  # It is pushed, and later popped.
    lazy: bool  # Only the first caller writes it.
    pooled: bool  # It is added to what others wrote.
    communal: bool  # It is meant for all.

    @property
    def weight(self) -> int:
        more = 2 * self.caller + self.personal + 2 * self.waits + self.handed + self.read
        more += 2 * (self.staged and self.life < Life.LONG)
        more -= 2 * (self.setting and self.caller == Caller.UNSEEN and not self.working)
        return more - 3 * self.pooled - (Life.LONG - self.life) - (self.distance > NEAR)

    def of_a_global(self) -> str:
        doubtful = self.caller == Caller.UNSEEN and (self.distance > 1 or self.setting)
        return "medium" if self.communal or doubtful else "high"

    def of_an_attribute(self) -> str:
        """Empty for no finding. Most objects are one caller's, so this asks for more."""
        life, caller = self.life, self.caller
        if self.communal or not self.read:
            return ""
        weak = caller == Caller.UNSEEN or self.pooled or (life < Life.LONG and not self.personal)
        if self.distance > NEAR and weak:
            plain = caller == Caller.REQUEST and not (self.pooled or self.lazy)
            plain |= self.personal and not self.pooled
            return "medium" if (self.buffered or plain) and life > Life.UNKNOWN else ""
        if life == Life.UNKNOWN:
            sure = caller == Caller.REQUEST or self.personal
            scratch = self.working and (self.waits or self.handed or caller == Caller.REQUEST)
            left = self.shareable and self.distance <= 1 and (self.personal or self.staged)
            found = ((self.waits and sure) or scratch or left) and not (self.pooled or self.lazy)
            return "medium" if found or (self.merged and self.working) else ""
        if self.pooled:
            if life == Life.LONG and (caller > Caller.UNSEEN or self.reused):
                return "high"
            own = self.stacked or (self.working and (self.reused or self.merged))
            return "medium" if caller == Caller.REQUEST or own else ""
        if self.lazy:
            if life == Life.LONG and (caller == Caller.REQUEST or self.personal):
                return "high"
            return "medium" if caller > Caller.UNSEEN else ""
        if life == Life.LONG:
            if caller > Caller.UNSEEN or self.handed or self.waits:
                return "high"
            return "medium" if self.reused or self.working or self.staged else "low"
        direct = self.distance <= 1 and (self.personal or caller == Caller.REQUEST)
        sure = (self.waits or direct) if self.for_users else (self.waits and direct)
        if sure and caller > Caller.UNSEEN:
            return "high"
        plausible = self.reused or self.working or self.staged or self.personal
        return "medium" if caller > Caller.UNSEEN or plausible else ""
