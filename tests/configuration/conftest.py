from textwrap import dedent

import httpx
import pytest
from click.testing import CliRunner

from dashboard.client import server
from dashboard.site.cli import main


@pytest.fixture
def whywait(api, monkeypatch, tmp_path):
    """Runs a client command against this process's server. The variables are the command's alone."""

    def forward(request):
        with monkeypatch.context() as servers:
            for name in variables:
                servers.delenv(name)
            reply = api.generic(request.method, request.url.path, request.content, "application/json")
        return httpx.Response(reply.status_code, headers=dict(reply.headers), content=reply.content)

    def connect(**_):
        return httpx.Client(base_url="http://testserver/api/v1/", transport=httpx.MockTransport(forward))

    def run(*arguments, **env):
        variables[:] = env
        return CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)

    variables = []
    monkeypatch.setattr(server, "connect", connect)
    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def apply(whywait, tmp_path):
    def run(text, *flags, ok=True, **env):
        (tmp_path / "whywait.yaml").write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        done = whywait("apply", "whywait.yaml", *flags, **env)
        assert done.exit_code == (0 if ok else 1), done.output
        return done.output

    return run
