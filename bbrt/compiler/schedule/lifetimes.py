"""When each scratch buffer is needed, by position in the op list."""

from __future__ import annotations

from bbrt.compiler.schedule.actions import Action, Schedule, Scope, Stretch
from bbrt.compiler.schedule.buffers import Buffer, Storage


class Life:
    __slots__ = ("first", "last", "scope")

    def __init__(self, first: int, last: int, scope: Scope) -> None:
        self.first, self.last = first, last
        self.scope = scope  # in which it begins, and which therefore holds all its uses


class Timeline:
    """Each stretch has a position, for its `bind`, and each of its actions follows."""

    def __init__(self, schedule: Schedule) -> None:
        self.actions: list[Action] = []
        self.stretches: list[Stretch] = []  # of each action
        self.starts: dict[Stretch, int] = {}
        for stretch in schedule.stretches:
            self.starts[stretch] = len(self.actions)
            self.actions += [Action("bind"), *stretch.actions]
            self.stretches += [stretch] * (1 + len(stretch.actions))
        self.end = len(self.actions)
        self.lives: dict[Buffer, Life] = {}  # in order of birth
        for position, action in enumerate(self.actions):
            for view in (*action.inputs, *action.outputs):
                if view.buffer.storage is not Storage.GIVEN:
                    self._use(view.buffer, position)
        for view in schedule.outputs:
            if view.buffer.storage is not Storage.GIVEN:
                self._use(view.buffer, self.end - 1)
                self.lives[view.buffer].last = self.end

    def _use(self, buffer: Buffer, position: int) -> None:
        scope = self.stretches[position].scope
        life = self.lives.get(buffer)
        if life is None:
            self.lives[buffer] = Life(position, position, scope)
            return
        while scope is not life.scope:  # what a loop uses from outside is needed until the loop is over
            assert scope.outer and scope.after, "a buffer is used outside the scope that made it"
            if scope.repeats:
                position = self.starts[scope.after]
            scope = scope.outer
        if position > life.last:
            life.last = position

    def ends(self, life: Life) -> list[int]:
        """The positions after which to free a buffer: its last use, and where paths that skip that use come to."""
        if life.last == self.end:
            return []
        stretch = self.stretches[life.last]
        ends = [life.last]
        scope = stretch.scope
        if self.actions[life.last].kernel == "jump":  # nothing after it runs; the first arm follows it
            ends, scope = [], self.stretches[life.last + 1].scope
        for inner in scope.outwards():
            if inner.outer is life.scope and inner.after:
                ends.append(self.starts[inner.after])
        return ends
