import pytest

from heurcache.devices.names import Arch
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import read_datasets
from heurcache.ranking.verification import save
from heurcache.training.learners.base import TrainingJob
from heurcache.training.pipeline import train
from heurcache.triton import record


@pytest.fixture(autouse=True)
def interpreter(monkeypatch, tmp_path):
    """Run kernels on the CPU, and give each test an empty history."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("HEURCACHE_TRITON_DIR", str(tmp_path / "tuned"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A folder with `double.csv`, a recorded table of `Doubler`, and a model trained on it."""
    from tests.triton.kernels import SIZES, Doubler

    folder = tmp_path_factory.mktemp("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        double = Doubler(record(folder / "double.csv"))
        for size in SIZES:
            double(size)
    columns = {"problem": ["N", "dtype"], "config": ["BLOCK", "num_warps"], "time": "time_ms"}
    datasets = read_datasets([folder / "double.csv"], ReadOptions("double", **columns))
    package = train(TrainingJob(Arch("cpu"), "double", settings={"steps": 100}), datasets)
    save(package, folder)
    return folder
