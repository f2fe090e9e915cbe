"""Lets a torch operator find its dispatcher by number.

The arguments of a torch operator cannot be arbitrary Python objects, so each dispatcher registers
a method here and passes the operator an integer. The table needs no lock, because single dict
operations and `itertools.count` are atomic with or without the GIL.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakMethod

from heurcache.dispatch.operands import Operands
from heurcache.errors import HeurcacheError

# A dispatcher's method that takes the operands and their torch device, and returns the result.
ConvMethod = Callable[[Operands, Any], Any]

_methods: dict[int, WeakMethod[ConvMethod]] = {}
_ids = itertools.count()


def register(method: ConvMethod) -> int:
    """Return an id by which `look_up` finds `method`, for as long as its dispatcher lives."""
    dispatcher_id = next(_ids)
    _methods[dispatcher_id] = WeakMethod(method, partial(_methods.pop, dispatcher_id))
    return dispatcher_id


def look_up(dispatcher_id: int) -> ConvMethod:
    """Return the method that was registered under this id."""
    reference = _methods.get(dispatcher_id)
    method = None if reference is None else reference()
    if method is None:
        raise HeurcacheError("this graph was traced with a Dispatcher that no longer exists")
    return method
