import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.product import Product


@contextmanager
def scratch_product(postgres=None):
    with tempfile.TemporaryDirectory() as folder, closing(Product(Path(folder), postgres)) as product:
        yield product


def report(what, value, target=None, unit="x", detail=""):
    verdict = "" if target is None else f" ({'within' if value <= target else 'OVER'} {target:g}{unit})"
    print(f"{what}: {value:.2f}{unit}{verdict}  {detail}".rstrip(), flush=True)


def percentile(values, share):
    return sorted(values)[max(round(len(values) * share) - 1, 0)]
