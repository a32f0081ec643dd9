import pytest

from tests.e2e.engines import tiny_engine
from tests.models import make_tiny


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="package")
def plain(target):
    with tiny_engine(target) as llm:
        yield llm
