import pytest

from jaxopt_ext._host import storage
from tests.exchange.common import WIDTH


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(storage, "BLOCK", 7000 * WIDTH)
