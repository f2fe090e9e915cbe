"""The errors that heurcache raises on purpose."""


class HeurcacheError(Exception):
    """Base of every error that heurcache raises on purpose."""


class ModelNotFound(HeurcacheError):
    """No model folder holds a model for this arch and solver."""


class ModelCorrupt(HeurcacheError):
    """A model file exists but cannot be trusted."""


class InvalidInput(HeurcacheError, ValueError):
    """A file, option or argument cannot be used as given."""


class InvalidProblem(InvalidInput):
    """A problem is impossible or unreadable, or leaves nothing to rank."""


class NothingToRank(InvalidProblem):
    """The problem is sound, but none of the model's candidates can serve it."""


class DeadlineExceeded(HeurcacheError, TimeoutError):
    """A wait or a call ran out of time."""
