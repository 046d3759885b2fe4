import functools

import pytest

from tests.export.quantize.support import prose, tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a family's tiny model. Shared: leave it as it is."""
    return functools.cache(lambda family: tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """A file to calibrate on, and another to score."""
    paths = [tmp_path_factory.mktemp("text") / name for name in ("calibration.txt", "held-out.txt")]
    for seed, path in enumerate(paths):
        path.write_text(prose(1000, seed))
    return paths
