"""A real Nomad cluster on loopback: one server and some raw_exec clients."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.go import go_environment
from tests.support.programs import ROOT, eventually, free_port, missing, program

# Nomad's defaults probe cloud metadata addresses, Consul, Vault, Docker and an update server. All are turned off.
COMMON = """
name = "{name}"
data_dir = "{folder}/{name}"
bind_addr = "127.0.0.1"
disable_update_check = true
ports {{ http = {port}, rpc = {rpc}, serf = {serf} }}
advertise {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
consul {{
  address = "unix://{folder}/no-consul.sock"
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}}
"""
SERVER = "server { enabled = true, bootstrap_expect = 1 }"
CLIENT = """
client {{
  enabled = true
  servers = ["127.0.0.1:{rpc}"]
  network_interface = "lo"
  cpu_total_compute = 2000
  memory_total_mb = 2048
  gc_disk_usage_threshold = 99
  options = {{
    "driver.allowlist" = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
  }}
}}
plugin "raw_exec" {{ config {{ enabled = true }} }}
"""
# An older Nomad leads to the same queries as the newest, which is followed on both databases.
OLDER = [pytest.param(old, marks=[pytest.mark.slow, pytest.mark.one_database]) for old in ("1.9.7", "1.7.7")]
VERSIONS = [pytest.param(None, id="newest"), *OLDER]


def task(name="main", script="exec sleep 900", cpu=20, memory=32, **more):
    config = {"command": "/bin/sh", "args": ["-c", script]}
    return {"Name": name, "Driver": "raw_exec", "Config": config, "Resources": {"CPU": cpu, "MemoryMB": memory}} | more


def silent_task(*arguments, **more):
    """A task whose output is not kept, so that Nomad starts no process to collect it."""
    return task(*arguments, LogConfig={"Disabled": True}, **more)


def job(name, *tasks, count=1, type="batch", group=None, **more):
    """A job with one group, `g`, that is neither restarted nor rescheduled unless `group` says so."""
    once = {"RestartPolicy": {"Attempts": 0, "Mode": "fail"}}
    if type in ("batch", "service"):
        once["ReschedulePolicy"] = {"Attempts": 0, "Unlimited": False}
    groups = [{"Name": "g", "Count": count, "Tasks": list(tasks) or [task()]} | once | (group or {})]
    return {"ID": name, "Name": name, "Type": type, "Datacenters": ["*"], "TaskGroups": groups} | more


def with_exec(*programs):
    """Configures a client for the exec driver, with only these programs and their libraries in each task's root."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    paths = {*map(str, programs), *libraries, "/etc/passwd"}  # Nomad 1.7 looks the task's user up inside the root.
    files = "\n".join(f'"{Path(path).resolve()}" = "{path}"' for path in paths)
    return f'client {{\noptions = {{ "driver.allowlist" = "raw_exec,exec" }}\nchroot_env {{\n{files}\n}}\n}}\n'


def older_nomad(version):
    path = ROOT / f".tools/nomad-{version}/bin/nomad"
    command = f"micromamba create -p .tools/nomad-{version} -c conda-forge nomad={version}"
    return path if path.exists() else missing(f"Nomad {version} is not installed. Get it with: {command}")


class Lab:
    def __init__(self, folder, clients=("",), server="", acl=False, tls=None, version=None):
        """`clients` has the extra configuration of each client. `tls` is an SSL context for reaching the server."""
        self.nomad, self.folder = older_nomad(version) if version else program("nomad"), folder
        self.port = free_port(3 * (len(clients) + 1))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=f"{self.url}/v1/", timeout=30, verify=tls or True)
        self.agents = {}
        self.token = ""
        folder.mkdir(parents=True, exist_ok=True)
        access = "\nacl { enabled = true }" if acl else ""
        self.configure("server", 0, SERVER, server + access)
        for number, extra in enumerate(clients, 1):
            self.configure(f"client-{number}", number, CLIENT.format(rpc=self.port + 1), extra + access)
        try:
            self.start_server()
            if acl:
                self.token = self.put("acl/bootstrap")["SecretID"]
                self.http.headers["X-Nomad-Token"] = self.token
            for number in range(1, len(clients) + 1):
                self.start(f"client-{number}")
            eventually(lambda: sum(node["Status"] == "ready" for node in self.get("nodes")) == len(clients), 120)
        except BaseException:
            self.close()
            raise

    def configure(self, name, number, role, extra):
        port = self.port + 3 * number
        common = COMMON.format(name=name, folder=self.folder, port=port, rpc=port + 1, serf=port + 2)
        (self.folder / f"{name}.hcl").write_text(common + role)
        (self.folder / f"{name}.extra.hcl").write_text(extra + '\nlog_level = "INFO"')

    def client_url(self, number=1):
        return f"http://127.0.0.1:{self.port + 3 * number}"

    def start(self, name):
        configs = [f"-config={self.folder}/{name}{suffix}.hcl" for suffix in ("", ".extra")]
        with (self.folder / f"{name}.log").open("a") as log:
            command = [self.nomad, "agent", *configs]
            self.agents[name] = subprocess.Popen(command, env=go_environment(), stdout=log, stderr=log)

    def start_server(self):
        def has_leader():
            with suppress(httpx.HTTPError):
                return self.http.get("agent/health").is_success

        self.start("server")
        eventually(has_leader, 90)

    def kill(self, name):
        """Ends an agent, and the tasks that would outlive it."""
        agent = self.agents.pop(name)
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(agent.pid).children(recursive=True)
            agent.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        agent.wait()

    def close(self):
        for name in list(self.agents):
            self.kill(name)
        # Run as root, a client mounts each task's secrets folder, and more in the root of an exec task.
        for mount in psutil.disk_partitions(all=True):
            if mount.mountpoint.startswith(f"{self.folder}/"):
                subprocess.run(["umount", "-l", mount.mountpoint], check=False)

    def call(self, method, route, body=None, **params):
        reply = self.http.request(method, route, json=body, params=params)
        assert reply.is_success, reply.text
        return json.loads(reply.content or "null")

    def get(self, route, **params):
        return self.call("GET", route, **params)

    def put(self, route, body=None, **params):
        return self.call("PUT", route, body, **params)

    def run(self, spec):
        return self.put("jobs", {"Job": spec})

    def stop(self, name, **params):
        return self.call("DELETE", f"job/{name}", **params)

    def allocations(self, name, status=None, **params):
        return [a for a in self.get(f"job/{name}/allocations", **params) if status in (None, a["ClientStatus"])]

    def node_id(self, name="client-1"):
        return next(node["ID"] for node in self.get("nodes") if node["Name"] == name)

    def require_exec(self):
        if not self.get(f"node/{self.node_id()}")["Drivers"].get("exec", {}).get("Healthy"):
            missing("Nomad's exec driver does not work on this machine.")

    def token_for(self, name, rules):
        self.put(f"acl/policy/{name}", {"Name": name, "Rules": rules})
        return self.put("acl/token", {"Name": name, "Type": "client", "Policies": [name]})
