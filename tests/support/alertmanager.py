"""A real Alertmanager on a free loopback port, with clustering off."""

import re
import subprocess
from contextlib import suppress

import httpx
import yaml

from tests.support.product import NO_AUTHORITIES
from tests.support.programs import ROOT, eventually, free_port, program


class Alertmanager:
    """Use it in a `with`. It routes as the manual says, to the path of each receiver's name under `notified`."""

    def __init__(self, folder, notified):
        self.folder, self.address = folder, f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.client = httpx.Client(base_url=self.url, verify=NO_AUTHORITIES, timeout=60)
        config = yaml.safe_load(
            re.search(r"```yaml\n(route:.*?)```", (ROOT / "docs/alertmanager.md").read_text(), re.S)[1]
        )
        config["route"] |= {"group_wait": "0s", "group_interval": "200ms"}
        config["receivers"] = [
            {"name": name, "webhook_configs": [{"url": f"{notified}/{name}"}]} for name in ("operators", "payments")
        ]
        (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.client.close()

    def start(self):
        flags = ["--config.file=alertmanager.yml", "--storage.path=data", "--log.level=warn"]
        flags += [f"--web.listen-address={self.address}", "--cluster.listen-address="]
        self.process = subprocess.Popen([program("prometheus-alertmanager"), *flags], cwd=self.folder)
        eventually(self.answers)

    def answers(self):
        if self.process.poll() is not None:
            raise RuntimeError("Alertmanager has exited.")
        with suppress(httpx.TransportError):
            return self.client.get("/-/ready").is_success

    def stop(self):
        self.process.kill()
        self.process.wait()

    def firing(self):
        return self.client.get("/api/v2/alerts").raise_for_status().json()

    def by_namespace(self):
        alerts = self.firing()
        found = {alert["labels"].get("namespace"): alert for alert in alerts}
        assert len(found) == len(alerts)
        return found
