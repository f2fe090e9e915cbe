from concurrent.futures import ThreadPoolExecutor

import pytest

from heurcache import ModelCache
from heurcache.dispatch import Dispatcher
from tests.dispatch.rig import PATIENT, Block


@pytest.fixture
def make(tmp_path):
    """Make a dispatcher that sees only the models in `tmp_path`."""

    def make(*kernels, deadlines=PATIENT, cache=None, **options):
        cache = cache or ModelCache([tmp_path])
        return Dispatcher(kernels=kernels, deadlines=deadlines, cache=cache, **options)

    return make


@pytest.fixture
def callers():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def block():
    """Make `Block`s that are released when the test ends."""
    made = []

    def new_block():
        made.append(Block())
        return made[-1]

    yield new_block
    for blocker in made:
        blocker.release.set()
