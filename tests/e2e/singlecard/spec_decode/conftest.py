import pytest

from tests.e2e.engines import engine
from tests.models import make_speaking


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    return make_speaking(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="package")
def plain(target):
    with engine(target) as llm:
        yield llm
