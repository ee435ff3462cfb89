"""A real OpenID Connect provider on loopback: `oidc-provider` from npm."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.product import NO_AUTHORITIES
from tests.support.programs import ROOT, eventually, free_port, missing, program

INSTALLED = ROOT / ".tools/oidc-provider"
CLIENT_ID, CLIENT_SECRET = "whywait", "a secret with+odd/characters:%41="


class IdentityProvider:
    def __init__(self, folder, callback_url):
        if not (INSTALLED / "node_modules/oidc-provider").is_dir():
            missing(
                "oidc-provider is not installed. Get it with: npm install --prefix .tools/oidc-provider oidc-provider"
            )
        self.file, port = folder / "provider.json", free_port()
        self.issuer = f"http://127.0.0.1:{port}"
        self.client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "redirect_uris": [callback_url]}
        self.set_accounts()
        command = [program("node"), Path(__file__).with_suffix(".mjs"), INSTALLED, str(port), self.file]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE)
        eventually(self.answers)

    def answers(self):
        if self.process.poll() is not None:
            raise RuntimeError("oidc-provider has ended.")
        with suppress(httpx.HTTPError):
            return httpx.get(f"{self.issuer}/jwks", verify=NO_AUTHORITIES).is_success

    def set_accounts(self, **claims_by_subject):
        self.file.write_text(json.dumps({"client": self.client, "accounts": claims_by_subject}))

    def visit(self, url, subject):
        """Signs in and consents on the provider's pages, and returns the URL that it sends the browser back to."""
        forms = [{"prompt": "login", "login": subject, "password": "any"}, {"prompt": "consent"}]
        with httpx.Client(verify=NO_AUTHORITIES) as browser:
            while url.startswith(f"{self.issuer}/"):
                reply = browser.post(url, data=forms.pop(0)) if "/interaction/" in url else browser.get(url)
                url = str(reply.url.join(reply.headers["Location"]))
        return url

    def close(self):
        self.process.kill()
        self.process.communicate()
