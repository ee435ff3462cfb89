"""Reads the files that `tests.releases.make` wrote for each release."""

import gzip
import json
from pathlib import Path

FOLDER = Path(__file__).with_name("fixtures")
RELEASES = sorted(path.name for path in FOLDER.glob("*/"))


def read(release, name):
    return gzip.decompress((FOLDER / release / f"{name}.gz").read_bytes())


def read_json(release, name):
    return json.loads(read(release, f"{name}.json"))
