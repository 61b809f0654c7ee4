import pytest

from tests.library.lowered import affine, write, write_for_many_cores


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """model.so, which computes y = 2 x + 1 on [4, 16] or [7, 16]. Tests leave it as it is."""
    path = tmp_path_factory.mktemp("library") / "model.so"
    write(path, affine(4), affine(7), options={"rounding": "fp32"})
    return path


@pytest.fixture(scope="session")
def wide_library(tmp_path_factory):
    """The same model, which starts as many threads as it is asked to."""
    path = tmp_path_factory.mktemp("wide") / "model.so"
    write_for_many_cores(path, affine(4), affine(7))
    return path
