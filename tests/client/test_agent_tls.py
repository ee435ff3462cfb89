import asyncio
import ssl
import subprocess

import httpx
import pytest

from dashboard.client.boosting.nomad import LocalNomad, NomadError
from tests.support.programs import program

TLS = """
tls {{
  http = true
  verify_https_client = true
  ca_file = "{folder}/nomad-agent-ca.pem"
  cert_file = "{folder}/global-server-nomad.pem"
  key_file = "{folder}/global-server-nomad-key.pem"
}}
"""


def test_the_agent_reaches_its_client_over_mutual_tls(lab, tmp_path, monkeypatch):
    for arguments in (["ca", "create"], ["cert", "create", "-server"], ["cert", "create", "-cli"]):
        subprocess.run([program("nomad"), "tls", *arguments], cwd=tmp_path, check=True, capture_output=True)
    ca, cert, key = (
        tmp_path / f"{name}.pem" for name in ("nomad-agent-ca", "global-cli-nomad", "global-cli-nomad-key")
    )
    context = ssl.create_default_context(cafile=ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(cert, key)
    cluster = lab([TLS.format(folder=tmp_path)], server=TLS.format(folder=tmp_path), tls=context)

    def node(**variables):
        async def ask(nomad):
            async with nomad.http:
                return (await nomad.node())[0]

        given = {"ADDR": cluster.client_url().replace("http:", "https:"), "CLIENT_CERT": cert, "CLIENT_KEY": key}
        with monkeypatch.context() as patch:
            for name, value in (given | variables).items():
                patch.setenv(f"NOMAD_{name}", str(value))
            return asyncio.run(ask(LocalNomad()))

    assert node(CACERT=ca, TLS_SERVER_NAME="server.global.nomad") == node(SKIP_VERIFY="True") == cluster.node_id()
    for wrong in ({}, {"CACERT": ca, "TLS_SERVER_NAME": "other.global.nomad"}):
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            node(**wrong)
    with pytest.raises(NomadError, match="is not a client"):
        node(CACERT=ca, ADDR=cluster.url)
