"""No request that schemathesis generates from the API's schema causes a server error."""

import json
import re
import subprocess
import sys
from base64 import b64decode
from collections import Counter
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from tests.support.hostile import populate
from tests.support.postgres import Postgres
from tests.support.product import NO_AUTHORITIES, Product

PUSHING = "^/api/v1/(events|gate|boosts)/"


def start(product):
    """Returns a token for each of schemathesis's filters of paths."""
    # `web` alone: with a worker, the webhooks that the requests invent would be looked up and called.
    product.start(role="web")
    populate(product)
    return {
        f"--exclude-path-regex={PUSHING}": product.token("admin"),
        f"--include-path-regex={PUSHING}": product.token("admin", "ingest", source="ci"),
    }


def fuzz(product, paths, token):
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


def send_again(product, entries, token):
    """Sends the requests to another server, and checks that they get as far there."""
    new_paths = {}  # PostgreSQL does not reuse the id of an insert that was rolled back, so ids differ.
    accepted, refused = Counter(), Counter()
    with httpx.Client(timeout=60, verify=NO_AUTHORITIES) as client:
        for entry in entries:
            request, first = entry["request"], entry["response"]
            old_path = re.sub(r"^http://[^/]+", "", request["url"])
            path = re.sub(r"^.*?/\d+/", lambda row: new_paths.get(row[0], row[0]), old_path)
            headers = {header["name"]: header["value"] for header in request["headers"]}
            headers |= {"Authorization": f"Bearer {token}"} if "Authorization" in headers else {}
            body = b64decode(request.get("postData", {}).get("text", ""))
            reply = client.request(request["method"], product.url + path, headers=headers, content=body)
            assert reply.status_code < 500, (request["method"], path, body)
            if first["status"] < 300:
                route = request["method"], re.sub(r"/\d+/", "/ID/", path.partition("?")[0])
                (accepted if reply.is_success else refused)[route] += 1
            if first["status"] == reply.status_code == 201:
                old_id = json.loads(b64decode(first["content"]["text"]))["id"]
                new_paths[f"{path}{old_id}/"] = f"{path}{reply.json()['id']}/"
    # A few answers may depend on the clock, or on an id in the body.
    assert refused.total() < accepted.total() / 20, refused
    assert refused.keys() <= accepted.keys()


@pytest.mark.timeout(1200)
@pytest.mark.cpu_bound
@pytest.mark.one_database
@pytest.mark.slow
def test_no_request_causes_a_server_error_on_either_database(product, tmp_path_factory):
    """The requests are generated for SQLite and repeated on PostgreSQL, because generating them is slow."""
    sent = {paths: fuzz(product, paths, token) for paths, token in start(product).items()}
    assert "Traceback" not in product.log.read_text()
    product.stop()

    with Postgres() as server, closing(Product(tmp_path_factory.mktemp("postgresql"), server.url)) as second:
        for paths, token in start(second).items():
            send_again(second, sent[paths], token)
        assert "Traceback" not in second.log.read_text()
