"""Fills every table of an installation, through commands, the API and the admin wherever they can."""

import gzip
import re
import time

from tests.releases.installation import PASSWORD
from tests.support.events import ended, lines, placed, seen, started, waiting, work_ended
from tests.support.programs import ROOT, eventually
from tests.support.receiver import Receiver, answer

RECORDINGS = ("cpu_exhausted", "constraint_filtered", "dispatch_periodic", "restart_reschedule")
NOMAD_TOKEN, STEERING_TOKEN, CONCOURSE_PASSWORD = "made-up-nomad-token", "made-up-steering-token", "made-up password"
HISTORY = [
    seen(0, "n1", pool="linux", max_starting=4),
    seen(0, "n2", pool="linux", max_active=1),
    seen(0, "n3", pool="mac"),
    waiting(10, "done", pool="linux", count=2),
    *(placed(20, "done-a", name="done"), started(31.5, "done-a", name="done"), ended(90, "done-a", name="done")),
    *(placed(25, "done-b", name="done"), started(70, "done-b", name="done")),
    ended(95, "done-b", name="done", outcome="failed", exit_code=2, log="\x1b[31m2 tests failed\x1b[0m in café.py\n"),
    work_ended(96, "done"),
    waiting(100, "open", pool="linux", count=3, detail="both runners are busy"),
    placed(200, "open-a", name="open"),
    waiting(300, "7", namespace="shop", job="checkout/größe-漢字", reason="constraint", pool="mac"),
    started(400, "stranded", "n3", name="stranded"),
    seen(500, "n3", state="down"),
]
# The admin has no page for groups, sign-in logs are turned off, and the last two need a crowded, live cluster.
OTHER_ROWS = """
import time
from django.utils import timezone
group = rows["auth_group"].create(name="log readers")
group.permissions.add(rows["auth_permission"].get(codename="read_logs"))
rows["auth_user"].get(username="grouped").groups.add(group)
for table in ("axes_accesslog", "axes_accessfailurelog"):
    rows[table].create(username="operator", ip_address="192.0.2.1")
rows["axes_accessattemptexpiration"].create(access_attempt=rows["axes_accessattempt"].get(), expires_at=timezone.now())
rows["steering_line"].create(node=rows["ledger_node"].get(source__name="prod"), since=time.time(), busy=True)
ci = rows["ledger_source"].get(name="ci")
rows["delays_ranking"].create(source=ci, length=86400, made_at=time.time(), jobs=[[["default", "build"], 7000.0]])
"""


def fill(installation):
    """Returns the secrets that were made, and the time at which the data is to be read."""
    installation.run("migrate")
    for name in RECORDINGS:
        stream = gzip.decompress((ROOT / "tests/recordings/nomad" / name / "stream.ndjson.gz").read_bytes()).decode()
        stream = re.sub('(?<="unique.hostname":")[^"]*', "node.example.com", stream)
        installation.run("import", "nomad", "-", "--source", name, input=stream)
    tokens = {
        "admin": installation.run("token", "create", "admin", "--scope=admin"),
        "ci": installation.run(
            "token", "create", "ci", "--scope=ingest", "--scope=gate", "--scope=read", "--source=ci"
        ),
    }
    with Receiver() as receiver, installation.serving("up", time.time()):
        admin, ci = installation.api(tokens["admin"]), installation.api(tokens["ci"])
        add_people(installation)
        ci.post("events/", content=lines(*HISTORY)).raise_for_status()
        webhook_secrets = add_alerts(admin, receiver)
        eventually(lambda: admin.get("delays/?source=ci").json()["total"]["count"] == 3)
        add_tickets(admin, ci)
    installation.run("sweep")
    # From here on only `web` runs, so nothing connects to the made-up addresses.
    with installation.serving("web", time.time()), installation.signed_in("operator") as operator:
        add_settings(operator, installation.api(tokens["admin"]))
        add_boost(installation.api(tokens["ci"]))
    installation.shell(OTHER_ROWS)
    return {"tokens": tokens, "webhook_secrets": webhook_secrets, "time": int(time.time()) + 1}


def post(api, route, **body):
    return api.post(route, json=body).raise_for_status().json()


def add_people(installation):
    link = re.search(r"/setup/\S+", installation.log.read_text())[0]
    passwords = {"password1": PASSWORD, "password2": PASSWORD}
    with installation.browser() as operator:
        operator.submit(link, username="operator", **passwords)
        for username, role in (("viewer", "Viewer"), ("grouped", "Viewer"), ("logs", "Viewer with logs")):
            operator.submit("/admin/auth/user/add/", username=username, role=role, **passwords)
        form = operator.form("/login/") | {"username": "nobody", "password": "wrong"}
        operator.post("/login/", data=form | {"csrfmiddlewaretoken": operator.cookies["whywait_csrf"]})


def add_alerts(admin, receiver):
    """Leaves firing and resolved alerts, and delivered and pending messages. Returns the first webhook's secrets."""
    receiver.behaviours["/chat"] = answer(503, b"try later", retry_after="3600")
    pager = post(admin, "webhooks/", name="pager", url=f"{receiver.url}/pager")
    chat = post(admin, "webhooks/", name="chat", url=f"{receiver.url}/chat", format="slack")
    rule = {"source": "ci", "threshold": 0, "webhooks": [pager["id"]]}
    post(admin, "alert-rules/", name="Any wait", kind="wait_age", **rule | {"webhooks": [pager["id"], chat["id"]]})
    brief = post(admin, "alert-rules/", name="Any failure", kind="failures", window=86400, repeat_every=600, **rule)
    eventually(lambda: admin.get(f"alerts/?rule={brief['id']}").json()["results"])
    admin.patch(f"alert-rules/{brief['id']}/", json={"enabled": False}).raise_for_status()
    eventually(lambda: any(message.json["type"] == "alert.resolved" for message in receiver.at("/pager")))
    eventually(lambda: not admin.get(f"deliveries/?state=pending&webhook={pager['id']}").json()["results"])
    post(admin, "silences/", source="ci", pool="mac", comment="Being replaced", duration=7200)
    return [pager["secret"], post(admin, f"webhooks/{pager['id']}/rotate/")["secret"]]


def add_tickets(admin, ci):
    """Leaves a closed ticket, one that holds the only slot of n2, and two in line behind it."""
    post(admin, "limits/", source="ci", kind="active", per="pool", pool="linux", max=20)
    post(admin, "limits/", source="ci", kind="starting", per="node", node="n1", max=2, mode="watch", start_timeout=90)
    for name in ("released", "holder", "first", "second"):
        post(ci, "gate/acquire/?wait=0", job="deploy", name=name, allocation=name, node="n2", ttl=3600)
    post(ci, "gate/release/", allocation="released")


def add_settings(operator, admin):
    for webhook in admin.get("webhooks/").json()["results"]:
        url = f"https://hooks.example.invalid/{webhook['name']}/secret-path"
        admin.patch(f"webhooks/{webhook['id']}/", json={"url": url}).raise_for_status()
    concourse = {"address": "https://ci.example.invalid", "username": "reader", "password": CONCOURSE_PASSWORD}
    operator.submit("/admin/ledger/source/add/?kind=concourse", name="builds", **concourse)
    nomad = {"address": "https://nomad.example.invalid", "region": "west", "token": NOMAD_TOKEN}
    operator.submit("/admin/ledger/source/add/?kind=nomad", name="prod", **nomad)
    [prod] = re.findall(r'value="(\d+)">prod<', operator.get("/admin/steering/steering/add/").text)
    operator.submit("/admin/steering/steering/add/", source=prod, token=STEERING_TOKEN, mark_after=45)
    operator.submit("/admin/boosts/maximum/add/", source=prod, max_factor=4)
    operator.submit("/admin/retention/logallowance/1/change/", megabytes=77)
    post(admin, "gate/acquire/?wait=0", source="prod", job="api", name="main", allocation="a1", node="client-1")
    post(admin, "retention/", source="ci", job="build", keep_failed_for=90 * 86400)
    [failure] = admin.get("failures/?source=ci").json()["results"]
    admin.patch(f"failures/{failure['id']}/", json={"pinned": True}).raise_for_status()


def add_boost(ci):
    now = time.time()
    boost = {
        "key": "b1",
        "namespace": "default",
        "job": "build",
        "name": "open",
        "allocation": "open-a",
        "task": "main",
    }
    boost |= {"factor": 4, "asked_factor": 8, "asked_seconds": 60, "usual_weight": 100, "raised_weight": 400}
    post(ci, "boosts/report/", node="n1", boosts=[boost | {"started_at": now - 5, "until": now + 55}])
