"""Requests that nobody would send on purpose, generated from the API's schema."""

import json
import re
import subprocess
import sys
from base64 import b64decode
from contextlib import closing
from pathlib import Path

import pytest
from django.test import Client

from tests.support.hostile import populate
from tests.support.in_process import httpx_client
from tests.support.postgres import Postgres
from tests.support.product import Product

PUSHING = "^/api/v1/(events|gate|boosts)/"


def fuzz(product, token, paths):
    """Has schemathesis look for a server error, and returns its requests and the replies as entries of a HAR file."""
    folder = product.folder
    (folder / "schema.yaml").write_bytes(product.api.get(f"{product.url}/api/schema/").content)
    (folder / "schemathesis.toml").write_text('[parameters]\n"query.wait" = 0\n')
    command = [Path(sys.executable).with_name("schemathesis"), "run", "schema.yaml", f"--url={product.url}", "--seed=1"]
    command += ["--checks=not_a_server_error", "--phases=coverage,fuzzing", "--max-examples=10"]
    command += ["--generation-deterministic", "--suppress-health-check=all", "--request-timeout=60"]
    command += ["--report-har-path=sent.har", "--report-preserve-bytes", "--output-sanitize=false"]
    command += [paths, f"--header=Authorization: Bearer {token}"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    return json.loads((folder / "sent.har").read_bytes())["log"]["entries"]


def send_again(client, entries):
    """Returns the share of the requests that get the same status as before."""
    moved = {}  # PostgreSQL does not reuse the id of an insert that was rolled back, so ids differ.
    alike = 0
    for entry in entries:
        request, response = entry["request"], entry["response"]
        url = re.sub(r"^.*?/\d+/", lambda row: moved.get(row[0], row[0]), request["url"])
        body = request.get("postData", {})
        content = b64decode(body.get("text", ""))
        has_token = any(header["name"] == "Authorization" for header in request["headers"])
        reply = (client if has_token else Client()).generic(request["method"], url, content, body.get("mimeType", ""))
        assert reply.status_code < 500, (request["method"], url, content)
        alike += reply.status_code == response["status"]
        if reply.status_code == response["status"] == 201:
            first_id = json.loads(b64decode(response["content"]["text"]))["id"]
            moved[f"{url}{first_id}/"] = f"{url}{reply.json()['id']}/"
    return alike / len(entries)


@pytest.mark.timeout(1200)
@pytest.mark.cpu_bound
@pytest.mark.one_database
@pytest.mark.slow
def test_no_request_causes_a_server_error_on_either_database(transactional_db, source, client_with, tmp_path, caplog):
    """A real server on PostgreSQL gets the requests first. They are then repeated in this process, on SQLite."""
    with Postgres() as server, closing(Product(tmp_path, server.url)) as product:
        # `web` alone: with a worker, the webhooks that this invents would be looked up and called.
        product.start(role="web")
        populate(product.client(product.token("ingest", "gate", source="ci")), product.api)
        as_admin = fuzz(product, product.token("admin"), f"--exclude-path-regex={PUSHING}")
        as_source = fuzz(product, product.token("admin", "ingest", source="ci"), f"--include-path-regex={PUSHING}")
    assert "Traceback" not in product.log.read_text()

    admin, pushing = client_with("admin"), client_with("admin", "ingest", source=source)
    populate(httpx_client(pushing), httpx_client(admin))
    assert min(len(as_admin), len(as_source)) > 1000
    # These shares show that the requests reached the same rows. A few answers, as on a lease, depend on the clock.
    assert send_again(admin, as_admin) > 0.9
    assert send_again(pushing, as_source) > 0.9
    assert "Traceback" not in caplog.text
