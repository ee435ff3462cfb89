"""The whole product and the light client, each installed from its wheel outside the checkout."""

import json
import subprocess
import sys
import tomllib

import httpx
import pytest

from dashboard.site.cli import CLIENTS
from tests.support import product as product_module
from tests.support.installs import VirtualEnvironment
from tests.support.programs import ROOT

JOB = {"ID": "web", "TaskGroups": [{"Name": "web", "Tasks": [{"Name": "web", "Driver": "raw_exec"}]}]}


def built(project, folder, *flags):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", *flags, "-o", folder, project], check=True)
    return next(folder.glob("*.whl"))


def test_the_light_client_has_the_version_of_the_whole_product():
    whole, light = (tomllib.loads((ROOT / x / "pyproject.toml").read_text())["project"] for x in (".", "client"))
    assert (light["version"], light["requires-python"]) == (whole["version"], whole["requires-python"])
    assert not [name for name in whole["dependencies"] if "whywait" in name]


@pytest.mark.one_database
@pytest.mark.slow
def test_each_install_works_alone_and_beside_the_other(product, tmp_path, monkeypatch):
    # Without --wheel, the wheel is built from a source distribution.
    light_wheel = built(ROOT / "client", tmp_path / "light wheel")
    whole_wheel = built(ROOT, tmp_path / "whole wheel", "--wheel")

    light = VirtualEnvironment(tmp_path / "light")
    assert "Django" not in light.install(light_wheel)
    assert light.megabytes() < 20
    listed = light.run("whywait", "--help", check=True).stdout.partition("Commands:")[2]
    assert [line.split()[0] for line in listed.strip().splitlines()] == list(CLIENTS)
    assert "0.1.0" in light.run("whywait", "--version").stdout
    injected = light.run("whywait", "inject", "--avoid-busy", input=json.dumps(JOB), check=True)
    assert json.loads(injected.stdout)["Affinities"]
    refused = light.run("whywait", "up", "--port", "1")
    [line] = refused.stderr.splitlines()
    assert (refused.returncode, "`whywait up` is a server command" in line) == (1, True)

    whole = VirtualEnvironment(tmp_path / "whole")
    whole.install(whole_wheel)
    monkeypatch.setattr(product_module, "COMMAND", [whole.folder / "bin/whywait"])
    product.env |= {"PYTHONPATH": "", "DATABASE_URL": "", "WHYWAIT_DATA_DIR": str(tmp_path / "new")}
    product.start()
    assert "Sign in" in httpx.get(f"{product.url}/login/").text
    for path in ("css/base.css", "js/live.js", "admin/css/base.css"):
        assert httpx.get(f"{product.url}/static/{path}").status_code == 200

    # The light client now owns the script, and passes server commands on.
    before = {path: path.stat().st_mtime_ns for path in whole.packages.glob("dashboard/**/*.py")}
    whole.install(light_wheel)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    env = {"WHYWAIT_URL": product.url, "WHYWAIT_TOKEN": product.token("read")}
    for install in (light, whole):
        assert "knows no work that matches web" in install.run("whywait", "why", "web", env=env).stderr
