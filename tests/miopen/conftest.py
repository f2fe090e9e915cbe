import pytest

from heurcache import ModelCache
from heurcache.miopen import Advisor
from heurcache.miopen import export as exporting
from heurcache.miopen.installation import Installation
from heurcache.miopen.records import Policy
from tests import fixed
from tests.miopen.folder import CK, FIND, MEASURED, PERF, TIMES, TUNED, Result

LEARNT = {"miopen_versions": ["3.5.2"]}


@pytest.fixture(autouse=True)
def _no_local_miopen(monkeypatch, tmp_path):
    monkeypatch.setenv("MIOPEN_SYSTEM_DB_PATH", str(tmp_path / "system"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setattr("heurcache.devices.detection.detect", lambda: None)
    for variable in ("MIOPEN_USER_DB_PATH", "MIOPEN_FIND_MODE", "MIOPEN_FIND_ENFORCE"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def models(tmp_path):
    fixed.write(tmp_path / "models", TIMES, domain=[{"dtype": "fp32"}], provenance=LEARNT)
    fixed.write(tmp_path / "models", {"Guess<1>": 1, "Other<2>": 2}, solver=CK)
    return tmp_path / "models"


@pytest.fixture
def db(tmp_path):
    folder = tmp_path / "db"
    folder.mkdir()
    (folder / FIND).write_text(MEASURED + "\n")
    (folder / PERF).write_text(TUNED + "\n")
    return folder


@pytest.fixture
def export(models, db):
    """Export with the models whose answers are known beforehand."""

    def run(*problems, folder=db, name=None, system_db=(), errata=None, **policy):
        cache = ModelCache([models], errata=errata)
        installation = Installation.find(folder, system_db, name=name)
        advisor = Advisor(installation, policy=Policy(**policy), cache=cache)
        return Result(exporting.export(problems, advisor))

    return run
