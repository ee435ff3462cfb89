"""The files that the commands make, and those that they refuse."""

import resource
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.one_database]


def test_the_database_is_private_and_no_damaged_backup_is_left_or_loaded(product, tmp_path):
    product.env["DATABASE_URL"] = ""
    data, backup = product.folder / "data", tmp_path / "backup"
    data.mkdir(exist_ok=True)
    (data / "whywait.sqlite3").unlink(missing_ok=True)
    data.chmod(0o755)
    product.run("backup", backup)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (data / "whywait.sqlite3", backup)] == [0o600, 0o600]

    cramped = subprocess.run(
        [sys.executable, "-B", "-m", "dashboard.site", "backup", tmp_path / "half"],
        env=product.env,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536)),
    )
    [line] = cramped.stderr.splitlines()
    assert "could not be written" in line
    assert not (tmp_path / "half").exists()

    with closing(sqlite3.connect(backup)) as saved:
        [(page,)] = saved.execute("SELECT rootpage FROM sqlite_master WHERE name = 'ledger_wait'")
        [(size,)] = saved.execute("PRAGMA page_size")
    with backup.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))
    assert "damaged" in product.run("restore", backup, check=False).stderr
