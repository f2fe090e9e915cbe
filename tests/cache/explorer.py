"""Runs real threads one at a time, in every order that needs at most a given number of preemptions.

The frontrun package also explores schedules, but it is a compiled extension, and these tests must
install on free-threaded Python too. The blanket package only replays a schedule that is written by
hand.
"""

import inspect
import re
import sys
import threading
from types import SimpleNamespace

from tests.toy import HANG_S


def lines_matching(module, *patterns):
    """Return the (file, line) pairs that match a pattern. A thread may be switched out at each.

    Every pattern must match, or else a change to the module could quietly leave fewer schedules.
    """
    lines = list(enumerate(inspect.getsource(module).splitlines(), 1))
    points = set()
    for pattern in patterns:
        found = {(module.__file__, number) for number, text in lines if re.search(pattern, text)}
        assert found, f"no line of {module.__name__} matches {pattern}"
        points |= found
    return points


class Schedule:
    """One execution of the threads. Only one thread runs at a time, so no lock is needed.

    Whenever several threads could run next, the next number in `prefix` chooses among them. Once
    `prefix` is used up, the current thread keeps running.
    """

    def __init__(self, prefix, preemptions, points):
        self._prefix, self._preemptions, self._points = prefix, preemptions, points
        self._files = {file for file, _ in points}
        self._ready = {}  # For each unfinished thread: whether it could go on.
        self._turns, self._current = {}, None
        self._over = threading.Event()
        self.choices, self.switches, self.errors = [], [], []
        self.files_reached = set()  # The files in which a thread came to a switch point.

    def primitives(self):
        """Return a fake `threading` module, whose locks wait through this schedule."""
        schedule = self

        class Lock:
            held = False

            def acquire(self, timeout=-1):
                schedule.wait_until(lambda: not self.held)
                self.held = True
                return True

            def release(self, *_):
                self.held = False

            def is_held_by_this_thread(self):
                return False

            def is_held_by_another_thread(self):
                # If a later test forks, the child asks this of any cache that is still alive.
                return self.held

            __enter__, __exit__ = acquire, release

        return SimpleNamespace(Lock=Lock, TIMEOUT_MAX=threading.TIMEOUT_MAX)

    def run(self, calls):
        for number, call in enumerate(calls):
            self._turns[number] = threading.Semaphore(0)
            self._ready[number] = _always
            threading.Thread(target=self._thread, args=(number, call), daemon=True).start()
        self._hand_over(None)
        assert self._over.wait(HANG_S)
        assert not self._ready, f"threads {list(self._ready)} are deadlocked"
        if self.errors:
            raise self.errors[0]

    def wait_until(self, ready):
        if not ready():
            assert self._current is not None, "a lone thread would wait for ever"
            self.pause("a wait", ready)

    def pause(self, where, ready=None):
        """Let any thread go next."""
        me = self._current
        if me is not None:
            self._ready[me] = ready or _always
            if self._hand_over(me) != me:
                self.switches.append(f"thread {me} stops at {where}")
                self._turns[me].acquire()

    def _hand_over(self, me):
        """Choose the next thread to run, wake it, and return its number."""
        options = [number for number, ready in self._ready.items() if ready()]
        if me in options:
            others = [number for number in options if number != me]
            options = [me, *others] if self._preemptions else [me]
        if not options:
            self._current = None
            self._over.set()
            return None
        choice = 0
        if len(options) > 1:
            choice = self._prefix[len(self.choices)] if len(self.choices) < len(self._prefix) else 0
            self.choices.append((choice, len(options)))
        chosen = self._current = options[choice]
        if chosen != me:
            if me in options:  # This thread could have gone on, so the switch is a preemption.
                self._preemptions -= 1
            self._turns[chosen].release()
        return chosen

    def _thread(self, number, call):
        def each_line(frame, event, _):
            if event == "line" and (frame.f_code.co_filename, frame.f_lineno) in self._points:
                self.files_reached.add(frame.f_code.co_filename)
                self.pause(f"{frame.f_code.co_name}:{frame.f_lineno}")
            return each_line

        self._turns[number].acquire()
        sys.settrace(lambda f, *_: each_line if f.f_code.co_filename in self._files else None)
        try:
            call()
        except BaseException as error:
            self.errors.append(error)
        sys.settrace(None)
        del self._ready[number]
        self._hand_over(None)


def explore(trial, preemptions, points):
    """Call `trial(schedule)` for each schedule, depth first, and return how many there were."""
    prefix, count = [], 0
    while True:
        schedule = Schedule(prefix, preemptions, points)
        try:
            trial(schedule)
        except BaseException as error:
            error.add_note(f"schedule {prefix}: {'; '.join(schedule.switches)}")
            raise
        count += 1
        choices = schedule.choices
        while choices and choices[-1][0] + 1 == choices[-1][1]:
            choices.pop()
        if not choices:
            return count
        prefix = [choice for choice, _ in choices]
        prefix[-1] += 1


def _always():
    return True
