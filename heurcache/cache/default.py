"""The process-wide cache, and the functions that use it."""

from heurcache.cache.model_cache import ModelCache
from heurcache.cache.settings import SHIPPED, EnvironmentSettings


class _DefaultCache(ModelCache):
    _settings_type = EnvironmentSettings


_cache = _DefaultCache([SHIPPED])

get_model = _cache.get_model
get_model_async = _cache.get_model_async
rank = _cache.rank
rank_many = _cache.rank_many


def default_cache() -> ModelCache:
    """Return the process-wide cache: `HEURCACHE_MODEL_PATH`'s folders, then the shipped models."""
    return _cache
