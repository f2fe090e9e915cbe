import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
for variable in ("HEURCACHE_MODEL_PATH", "HEURCACHE_ERRATA", "HEURCACHE_EXIT_GUARD"):
    os.environ.pop(variable, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def data():
    """AMD's real files, which the repository does not hold."""
    if not DATA.is_dir():
        pytest.skip("AMD's databases and models are not at ../shared/data")
    return DATA


@pytest.fixture
def cli(capsys):
    """A function that runs the command line in this process, and returns (status, out, err)."""
    from heurcache.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return (stop.value.code, *capsys.readouterr())

    return run
