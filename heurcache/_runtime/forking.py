"""Repairs shared objects in the child process after a fork.

A forked child has only the thread that called `fork`. A lock that another thread held stays locked
for ever, and work that another thread had begun never ends. Every object that owns a lock or waits
for other threads registers here, and is told to start afresh in each child.
"""

import os
import weakref
from collections.abc import Callable
from typing import Protocol


class Renewable(Protocol):
    def renew(self) -> None:
        """Replace the object's locks, and forget the work that other threads had in progress."""


_registered: weakref.WeakSet[Renewable] = weakref.WeakSet()


def renew_after_fork(instance: Renewable) -> None:
    """Call `instance.renew` in every forked child, without keeping it alive."""
    _registered.add(instance)


def call_after_fork(function: Callable[[], object]) -> None:
    """Call `function` in every forked child. This is for state that belongs to a module."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _renew_registered() -> None:
    for instance in list(_registered):
        instance.renew()


call_after_fork(_renew_registered)
