import pytest

from tests.support.postgres import Postgres
from tests.support.product import Product
from tests.support.redis import Redis


@pytest.fixture
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def fleet(tmp_path, postgres, redis):
    """The product on a PostgreSQL and a Redis of its own, with no role started yet."""
    (tmp_path / "fleet").mkdir()
    product = Product(tmp_path / "fleet", postgres.url)
    product.env["REDIS_URL"] = redis.url
    yield product
    product.close()
    if product.log.exists():
        print(product.log.read_text())
