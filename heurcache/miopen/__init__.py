"""A user's MIOpen: where it keeps its databases, and which picks are safe to write into them."""

from heurcache.miopen.advisor import Advice, Advisor
from heurcache.miopen.hook import Hook, HookStats, enable

__all__ = ["Advice", "Advisor", "Hook", "HookStats", "enable"]
