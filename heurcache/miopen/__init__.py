"""A user's MIOpen: where it keeps its databases, and which picks are safe to write into them."""

from heurcache.miopen.advisor import Advice, Advisor

__all__ = ["Advice", "Advisor"]
