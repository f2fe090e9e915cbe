import pytest

from tests import toy


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    toy.write(folder, "gfx942")
    toy.write(folder, "gfx950", seed=1)
    return folder
