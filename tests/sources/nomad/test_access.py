"""ACLs and TLS, on a real Nomad."""

import asyncio
import re
import ssl
import subprocess

import pytest

from dashboard.ledger import encryption
from dashboard.ledger.models import Source
from dashboard.sources.base import Settings, SourceError
from dashboard.sources.nomad import api as nomad_api
from dashboard.sources.nomad.kind import from_environment
from dashboard.sources.nomad.probe import probe
from tests.support.following import add_source, following, rows, state_of
from tests.support.nomad import VERSIONS, job, task
from tests.support.programs import ROOT, eventually, program

LEAST = re.search(r"```hcl\n(.*?)```", (ROOT / "docs/nomad.md").read_text(), re.S)[1]


def verdict(settings):
    try:
        return asyncio.run(probe(settings))
    except SourceError as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize("version", VERSIONS)
def test_the_documented_policy_is_enough_and_each_part_is_needed(lab, transactional_db, api, monkeypatch, version):
    monkeypatch.setattr(nomad_api, "HEARTBEAT_TIMEOUT", 3)
    nomad = lab(acl=True, version=version)
    nomad.put("namespace/other", {"Name": "other"})
    nomad.run(job("doomed", task(script="echo goodbye >&2; exit 3")))
    nomad.run(job("huge", task(memory=9000), Namespace="other"))
    eventually(lambda: nomad.allocations("doomed", "failed"))

    def with_policy(name, rules):
        return verdict(Settings(nomad.url, {"token": nomad.token_for(name, rules)["SecretID"]}))

    assert "wants an ACL token" in verdict(Settings(nomad.url))
    assert "does not know" in verdict(Settings(nomad.url, {"token": "00000000-0000-0000-0000-000000000000"}))
    assert "does not know" in verdict(Settings(nomad.url, {"token": "mistyped"}))
    assert "lacks list-jobs" in with_policy("a", LEAST.replace('"list-jobs", ', ""))
    assert "read-job" in with_policy("b", LEAST.replace('"read-job", ', ""))
    assert "lacks read-logs" in with_policy("c", LEAST.replace(', "read-logs"', ""))
    assert "lacks node" in with_policy("d", LEAST[: LEAST.index("node {")])
    assert {
        None: "Refused: Nomad accepts the event stream but",
        "1.9.7": "Refused: The ACL token lacks read-job on every namespace",
        "1.7.7": "Connected. It sees 1 node and the 1 namespace that its token may read.",
    }[version] in with_policy("e", LEAST.replace("*", "default"))
    assert with_policy("least", LEAST) == "Connected. It sees 1 node and every namespace."
    least = {"token": nomad.token_for("least", LEAST)["SecretID"]}
    assert verdict(Settings(nomad.url, least | {"namespace": "other"})).startswith("Connected")
    assert "no namespace othr. Those that whywait may see: default and other" in verdict(
        Settings(nomad.url, least | {"namespace": "othr"})
    )
    assert "must have http://" in verdict(Settings(nomad.url.replace("http:", "https:")))

    narrow = add_source("narrow", nomad.url, token=nomad.token_for("e", LEAST.replace("*", "default"))["SecretID"])
    with following():
        eventually(lambda: "read-job on every namespace" in state_of(api, "narrow")["detail"])
    narrow.delete()

    token = nomad.token_for("least", LEAST)
    source = add_source("nomad", nomad.url, token=token["SecretID"])
    with following():
        eventually(lambda: rows(api, "waits", namespace="other", reason="too_large"))
        [failure] = eventually(lambda: rows(api, "failures"))
        eventually(lambda: "goodbye" in api.get(f"/api/v1/failures/{failure['id']}/").text)

        nomad.call("DELETE", f"acl/token/{token['AccessorID']}")
        eventually(lambda: "revoked" in state_of(api, "nomad")["detail"], 90)
        assert state_of(api, "nomad")["state"] == "refused"
        nomad.stop("huge", namespace="other")
        sealed = encryption.encrypt({"token": nomad.token_for("least", LEAST)["SecretID"]})
        Source.objects.filter(pk=source.pk).update(sealed_options=sealed)
        eventually(lambda: state_of(api, "nomad")["state"] == "live" and not rows(api, "waits", open="true"))


def test_mutual_tls_by_the_variables_of_nomads_own_command(lab, tmp_path):
    for arguments in ("ca create", "cert create -server", "cert create -cli"):
        subprocess.run([program("nomad"), "tls", *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    ca, cert, key = (
        str(tmp_path / name) for name in ("nomad-agent-ca.pem", "global-cli-nomad.pem", "global-cli-nomad-key.pem")
    )
    context = ssl.create_default_context(cafile=ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(cert, key)
    server = f"""tls {{
      http = true
      verify_https_client = true
      ca_file = "{ca}"
      cert_file = "{tmp_path}/global-server-nomad.pem"
      key_file = "{tmp_path}/global-server-nomad-key.pem"
    }}"""
    nomad = lab(clients=(), server=server, tls=context)
    client = {"NOMAD_ADDR": nomad.url, "NOMAD_CLIENT_CERT": cert, "NOMAD_CLIENT_KEY": key}

    def with_variables(**variables):
        return verdict(from_environment(variables))

    assert with_variables(**client, NOMAD_CACERT=ca).startswith("Connected")
    assert with_variables(**client, NOMAD_CACERT=ca, NOMAD_TLS_SERVER_NAME="server.global.nomad").startswith(
        "Connected"
    )
    assert with_variables(**client, NOMAD_SKIP_VERIFY="true").startswith("Connected")
    assert "mismatch" in with_variables(**client, NOMAD_CACERT=ca, NOMAD_TLS_SERVER_NAME="another.name")
    assert "certificate verify failed" in with_variables(**client)
    assert with_variables(NOMAD_ADDR=nomad.url, NOMAD_CACERT=ca).startswith("Unreachable")
    assert "must have https://" in with_variables(NOMAD_ADDR=nomad.url.replace("https:", "http:"))
    with pytest.raises(SourceError, match="NOMAD_CACERT: cannot read"):
        with_variables(NOMAD_ADDR=nomad.url, NOMAD_CACERT=f"{ca}.missing")
