"""Dicts that threads share without a lock."""

from typing import Any, NoReturn, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class FrozenDict(dict[str, Any]):
    """A read-only dict, which threads can share. It prints, pickles and dumps as a plain dict."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("this mapping belongs to a shared model; change a copy of it")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def remember(table: dict[_K, _V], key: _K, value: _V, limit: int) -> _V:
    """Store `value` in `table` and return it. A table with `limit` entries is emptied first.

    No lock is needed. The worst that a race can cause is that a value is computed again.
    """
    if len(table) >= limit:
        table.clear()
    table[key] = value
    return value
