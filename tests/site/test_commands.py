import gzip
import json
import signal
import stat
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, eventually
from tests.support.recordings import FOLDER, assert_shows, expected_of, stream_of

STREAM = FOLDER / "memory_exhausted/stream.ndjson.gz"


def one_line_error(done):
    assert done.returncode != 0
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=[pytest.mark.slow, pytest.mark.one_database])]
)
def test_up_runs_the_demo_and_stops_cleanly(product, number):
    server = product.start("--demo")
    eventually(lambda: product.state("demo") == "live", 120)
    assert {"too_large", "constraint", "port", "template"} <= {w["reason"] for w in product.rows("waits", open="true")}
    assert product.rows("failures")
    eventually(lambda: product.api.get("delays/").json()["total"]["count"])
    server.send_signal(number)
    assert server.wait(60) == 0
    assert "Traceback" not in product.log.read_text()
    assert stat.S_IMODE((product.folder / "data/secret-key").stat().st_mode) == 0o600


def test_import_takes_plain_gzip_and_standard_input_beside_a_server(product, tmp_path):
    product.start()
    plain = tmp_path / "saved on windows.ndjson"
    plain.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(line.rstrip() for line in stream_of("memory_exhausted")))
    for name, file, data in (
        ("gz", STREAM, None),
        ("plain", plain, None),
        ("piped", "-", STREAM.read_bytes()),
        ("gz", plain, None),
    ):
        assert "malformed" not in product.run("import", "nomad", file, "--source", name, input=data).stdout
        waits, nodes = product.rows("waits", open="true", source=name), product.rows("nodes", source=name)
        assert_shows(expected_of("memory_exhausted"), waits, nodes)
        assert product.state(name) == "imported"
    assert len(product.rows("waits", source="gz")) == len(product.rows("waits", source="plain"))
    token = product.run("token", "create", "reader", "--scope=read", "--source=gz").stdout.strip()
    answer = json.loads(product.run("why", "crunch", "--json", WHYWAIT_TOKEN=token).stdout)
    assert [(wait["source"], wait["count"]) for wait in answer["waits"]] == [("gz", 4)]


@pytest.mark.slow
def test_a_file_that_is_not_a_stream_gets_one_line_and_stores_nothing(product, tmp_path):
    cases = {
        b"hello\n": "not a Nomad event stream",
        b'{"Job": {"ID": "x"}}\n': "not a Nomad event stream",
        b"[" * 100_000: "not a Nomad event stream",
        b"{}\n": "no events",
        gzip.compress(b"{}\n" * 1000)[:-12]: "ended before",
    }
    for content, cause in cases.items():
        (tmp_path / "file").write_bytes(content)
        assert cause in one_line_error(product.run("import", "nomad", tmp_path / "file", "--source", "x", check=False))
    assert "No such file" in one_line_error(
        product.run("import", "nomad", tmp_path / "no", "--source", "x", check=False)
    )
    assert product.python("from dashboard.ledger.models import Source; print(Source.objects.count())") == "0"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", "mysql://db/whywait"),
        ("DATABASE_URL", "nonsense"),
        ("REDIS_URL", "localhost:6379"),
        ("REDIS_URL", "redis://127.0.0.1:1?db=one"),
        ("WHYWAIT_URL", "whywait.example.com"),
        ("WHYWAIT_URL", "https://example.com/whywait"),
        ("WHYWAIT_PUBLIC", "maybe"),
        ("WHYWAIT_WEBHOOK_ALLOW", "10.0.0.0/99"),
        ("WHYWAIT_DATA_DIR", "/dev/null/data"),
        ("NOMAD_ADDR", "localhost:4646"),
    ],
)
@pytest.mark.one_database
def test_a_bad_setting_stops_start_up_with_one_line(product, name, value):
    assert name in one_line_error(product.run("up", "--port", product.port, check=False, **{name: value}))


def test_a_database_that_is_not_there_or_a_port_in_use_is_one_line_too(product):
    url = f"postgres://whywait:secret@127.0.0.1:{product.port}/whywait"
    line = one_line_error(product.run("up", check=False, DATABASE_URL=url))
    assert "Cannot use the database" in line
    assert "secret" not in line
    product.start()
    assert "already in use" in one_line_error(product.run("up", "--port", product.port, check=False))


@pytest.mark.one_database
def test_the_deployment_checks_are_clean_behind_tls(product):
    command = [sys.executable, ROOT / "manage.py", "check", "--deploy", "--fail-level", "WARNING"]
    done = subprocess.run(
        command, env=product.env | {"WHYWAIT_URL": "https://example.com"}, capture_output=True, text=True
    )
    assert "no issues (0 silenced)" in done.stdout, done.stderr


def test_the_client_commands_start_without_django():
    code = "import sys; from dashboard.site import cli; [cli.main.get_command(None, name) for name in cli.CLIENTS]"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'django' not in sys.modules"], cwd=ROOT, check=True)


@pytest.mark.one_database
def test_templates_load_before_the_routes_do(product):
    """Django runs its checks in any order."""
    assert product.python("from django.template import engines; print(len(engines.all()))") == "1"
