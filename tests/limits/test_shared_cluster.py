"""The gate on a real Nomad that is set up as a shared cluster is: with mutual TLS, and without raw_exec."""

import json
import ssl
import subprocess

import httpx
import pytest

from dashboard.client.job_parts import BUSY_KEY, GATE, KEEP_LOGS
from dashboard.sources.nomad.kind import from_environment
from dashboard.sources.nomad.steering import mark_busy
from tests.support.nomad import job, task, with_exec
from tests.support.programs import eventually, program

TLS = """tls {{
  http = true
  rpc = true
  verify_server_hostname = true
  verify_https_client = true
  ca_file = "{folder}/nomad-agent-ca.pem"
  cert_file = "{folder}/global-{role}-nomad.pem"
  key_file = "{folder}/global-{role}-nomad-key.pem"
}}
"""


def start_cluster(lab, folder):
    """Returns the cluster, and the variables with which Nomad's own command would reach it."""
    for arguments in ("ca create", "cert create -server", "cert create -client", "cert create -cli"):
        subprocess.run([program("nomad"), "tls", *arguments.split()], cwd=folder, check=True, capture_output=True)
    ca, cert, key = (f"{folder}/{name}.pem" for name in ("nomad-agent-ca", "global-cli-nomad", "global-cli-nomad-key"))
    context = ssl.create_default_context(cafile=ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(cert, key)
    tools = with_exec("/bin/sh", *(program(name) for name in ("curl", "cat", "date", "sleep")))
    client, server = (TLS.format(folder=folder, role=role) for role in ("client", "server"))
    nomad = lab([tools + client], server=server, tls=context)
    nomad.require_exec()
    nomad.put("namespace/shared", {"Name": "shared", "Capabilities": {"DisabledTaskDrivers": ["raw_exec"]}})
    return nomad, {"NOMAD_ADDR": nomad.url, "NOMAD_CACERT": ca, "NOMAD_CLIENT_CERT": cert, "NOMAD_CLIENT_KEY": key}


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.one_database
def test_the_gate_under_exec_followed_with_mutual_tls(lab, product, tmp_path):
    nomad, variables = start_cluster(lab, tmp_path)
    product.start(**variables)
    eventually(lambda: product.state("nomad") == "live")
    product.api.post("limits/", json={"source": "nomad", "kind": "active", "per": "node", "max": 1}).raise_for_status()

    def injected(name, *flags, count=1, **of_task):
        spec = job(name, task(Driver="exec", **of_task), count=count, Namespace="shared")
        return json.loads(product.run("inject", *flags, input=json.dumps(spec).encode()).stdout) if flags else spec

    def states(name, of="main"):
        found = nomad.allocations(name, namespace="shared")
        return sorted((allocation["TaskStates"] or {}).get(of, {}).get("State", "") for allocation in found)

    def plan(spec):
        return nomad.http.put(f"job/{spec['ID']}/plan", json={"Job": spec})

    assert "not allowed in namespace" in plan(injected("j", "--gate")).text
    for driver in ("docker", "podman"):
        spec = injected("j", "--gate", "--keep-logs", "--driver", driver)
        checked = nomad.put("validate/job", {"Job": spec})
        assert (checked["Error"], checked["Warnings"]) == ("", "")
        assert plan(spec).status_code == httpx.codes.OK

    nomad.run(injected("gated", "--gate", "--driver", "exec", count=2, memory=900))
    eventually(lambda: states("gated") == ["pending", "running"], 180)
    eventually(lambda: product.rows("waits", open="true", reason="limit"))
    assert states("gated", GATE) == ["dead", "running"]

    nomad.run(injected("blocked", memory=900))
    [wait] = eventually(lambda: product.rows("waits", open="true", reason="capacity"))
    assert "whywait's own limit of 1 active per node" in wait["summary"]
    assert product.rows("demand") == []
    nomad.stop("blocked", namespace="shared")

    [holder] = product.rows("gate/tickets", stage="active")
    product.api.post("gate/release/", json={"source": "nomad", "allocation": holder["allocation"]}).raise_for_status()
    eventually(lambda: states("gated") == ["running", "running"], 120)
    assert not product.rows("gate/tickets", ending="bypassed")

    flags = "--gate", "--keep-logs", "--driver", "exec", "--source", "mistyped", "--retry-for", 1
    nomad.run(injected("astray", *flags, script="echo last words >&2; exit 3"))
    [bypass] = eventually(lambda: product.rows("gate/tickets", ending="bypassed"), 120)
    assert (bypass["job"], bypass["never_asked"]) == ("astray", True)
    eventually(lambda: "job astray in namespace shared ran the gate's task but never asked" in product.log.read_text())
    [failure] = eventually(lambda: product.rows("failures"))
    eventually(lambda: "last words" in product.api.get(f"failures/{failure['id']}/").text)
    eventually(lambda: states("astray", KEEP_LOGS) == ["dead"])
    kept = nomad.allocations("astray", namespace="shared")[0]["TaskStates"][KEEP_LOGS]
    assert (bool(kept["StartedAt"]), kept["Failed"]) == (True, False)

    mark_busy(from_environment(variables), "", nomad.node_id(), True)
    assert BUSY_KEY in nomad.get("client/metadata", node_id=nomad.node_id())["Dynamic"]
    assert "Traceback" not in product.log.read_text()
