"""The errors that heurcache raises on purpose."""


class HeurcacheError(Exception):
    """The base class of every error that heurcache raises on purpose."""


class ModelNotFound(HeurcacheError):
    """No model folder holds a model for this arch and solver."""


class ModelCorrupt(HeurcacheError):
    """A model file exists, but it is damaged or inconsistent and cannot be trusted."""


class InvalidInput(HeurcacheError, ValueError):
    """A file, option or argument cannot be used as given."""


class InvalidProblem(InvalidInput):
    """A problem is impossible or unreadable, or no candidate can run it."""


class NothingToRank(InvalidProblem):
    """The problem is valid, but none of the model's candidates can run it."""


class DeadlineExceeded(HeurcacheError, TimeoutError):
    """A wait or a call ran out of time."""
