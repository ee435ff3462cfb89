"""REDIS_URL and the compose file's database settings, against a real Redis and a real PostgreSQL."""

import json
import tempfile
from pathlib import Path

import pytest
import redis
import yaml
from django.core.exceptions import ImproperlyConfigured

from dashboard.site import redis_settings
from tests.support.databases import execute
from tests.support.postgres import Postgres
from tests.support.programs import ROOT, free_port
from tests.support.receiver import certificate_for
from tests.support.redis import Redis

pytestmark = pytest.mark.one_database
# This prints what Celery and the channel layer each make of the settings.
USE_BOTH = """
import asyncio, json
from channels.layers import get_channel_layer
from dashboard.site.celery import app

def queue_a_task():
    with app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        app.send_task("nothing", connection=connection)

def outcome(use):
    try:
        use()
    except Exception as error:
        return str(error)
    return "ok"

wake_others = lambda: asyncio.run(get_channel_layer().group_send("group", {"type": "nothing"}))
print(json.dumps([outcome(queue_a_task), outcome(wake_others)]))
"""


def outcomes(product, url, ca_file=""):
    product.env |= {"REDIS_URL": url, "WHYWAIT_REDIS_CA_FILE": str(ca_file)}
    return json.loads(product.python(USE_BOTH))


@pytest.mark.slow
def test_celery_and_the_channel_layer_both_verify_the_certificate_and_its_name(product, tmp_path):
    port, pair = free_port(), certificate_for("localhost", tmp_path / "redis.pem")
    tls = ["--tls-port", str(port), "--tls-cert-file", pair, "--tls-key-file", pair, "--tls-auth-clients", "no"]
    url = f"rediss://localhost:{port}/2"
    with Redis(tmp_path, *tls) as server:
        assert all("certificate verify failed" in each for each in outcomes(product, url))
        assert all("mismatch" in each for each in outcomes(product, url.replace("localhost", "127.0.0.1"), pair))
        assert outcomes(product, url, pair) == ["ok", "ok"]
        assert outcomes(product, f"{url}?ssl_ca_certs={pair}") == ["ok", "ok"]
        assert outcomes(product, f"{url}?ssl_cert_reqs=CERT_NONE") == ["ok", "ok"]
        with redis.Redis("127.0.0.1", server.port, db=2) as client:
            assert client.llen("whywait") == 3


@pytest.mark.slow
def test_celery_uses_the_database_that_the_url_names(product, tmp_path):
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, Redis(tmp_path, "--unixsocket", f"{folder}/r") as server:
        assert outcomes(product, f"unix://{folder}/r?db=1") == ["ok", "ok"]
        assert outcomes(product, f"redis://127.0.0.1:{server.port}?db=3") == ["ok", "ok"]
        with redis.from_url(server.url) as client:
            assert set(client.info("keyspace")) == {"db1", "db3"}


@pytest.mark.parametrize(
    ("url", "file", "complaint"),
    [
        ("rediss://localhost", "missing.pem", "No such file"),
        ("rediss://localhost", "README.md", "holds no certificate"),
        ("redis://localhost", "README.md", "must begin rediss://"),
        ("rediss://localhost?ssl_cert_reqs=maybe", "README.md", "required, optional or none"),
    ],
)
def test_a_mistake_about_tls_is_named(monkeypatch, url, file, complaint):
    monkeypatch.setenv("REDIS_URL", url)
    monkeypatch.setenv("WHYWAIT_REDIS_CA_FILE", str(ROOT / file))
    with pytest.raises(ImproperlyConfigured, match=complaint):
        redis_settings.from_environment()


@pytest.mark.slow
def test_the_compose_file_takes_any_postgresql_password(product):
    password = "a/b@c:d#e?f%2F g"
    text = (ROOT / "deploy/compose.yaml").read_text()
    given = yaml.safe_load(text)["x-whywait"]["environment"]
    with Postgres() as server:
        execute(server.url, f"CREATE ROLE whywait LOGIN PASSWORD '{password}'")
        execute(server.url, "CREATE DATABASE whywait OWNER whywait")
        rules = Path(server.folder, "data/pg_hba.conf")
        rules.write_text(f"host all whywait 127.0.0.1/32 scram-sha-256\n{rules.read_text()}")
        server.stop()
        server.start()

        def complaint(typed):
            env = {
                name: given[name].replace("${POSTGRES_PASSWORD:?}", typed) for name in ("DATABASE_URL", "PGPASSWORD")
            }
            env["DATABASE_URL"] = env["DATABASE_URL"].replace("@postgres/", f"@127.0.0.1:{server.port}/")
            return product.run("token", "create", "t", "--scope=read", check=False, **env).stderr

        assert "password authentication failed" in complaint("another")
        assert "not up to date" in complaint(password)
