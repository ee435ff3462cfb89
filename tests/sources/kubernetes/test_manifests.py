"""Reading a manifest for `whywait check`. None of these gets as far as asking the cluster."""

import json

import pytest
import yaml

from dashboard.client.job_file import is_manifest
from dashboard.sources.base import InvalidJob, JobText, Settings
from dashboard.sources.kubernetes.job_requests import is_workload, plan_of, read_job
from dashboard.sources.kubernetes.manifests import objects_in
from tests.support.kubernetes import deployment, manifest

pytestmark = pytest.mark.one_database
WEB = deployment("web", 3, nodeSelector={"built": "2024-01-01"})
SETTINGS = manifest("v1", "ConfigMap", "settings", data={"job.hcl": "x = 1"})
TEXT = yaml.safe_dump(WEB)
EXPORTED = WEB | {"status": {"conditions": "any"}, "metadata": {"name": "web", "creationTimestamp": None, "uid": 1}}


def plans(text):
    return [(each.namespace, each.name, plan_of(each)) for each in objects_in(text, "") if is_workload(each)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        f"# A comment.\n---\n\n---\n{yaml.safe_dump(SETTINGS)}---\n\ufeff{TEXT}...\n---\n# Only a comment.\n",
        TEXT.replace("'2024-01-01'", "2024-01-01").replace("      containers:", "      affinity:\n      containers:"),
        TEXT.replace("  template:", "  other: &three {replicas: 3}\n  template:").replace("  replicas: 3\n", "")
        + "  <<: *three\n",
        yaml.safe_dump(WEB, default_flow_style=True),
        json.dumps(WEB, indent="\t"),
        f"{json.dumps(SETTINGS)}\n{json.dumps(WEB)}",
        json.dumps([SETTINGS, WEB]),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [SETTINGS, EXPORTED]}),
        json.dumps({"kind": "DeploymentList", "items": [{key: WEB[key] for key in ("metadata", "spec")}]}),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(text):
    assert is_manifest(text)
    assert plans(text) == plans(TEXT) != []


@pytest.mark.parametrize(
    "text", ['job "a" {\n data = <<EOF\napiVersion: v1\nkind: Pod\nEOF\n}', '{"Meta": {"kind": "a"}, "TaskGroups": []}']
)
def test_a_nomad_job_is_not_a_manifest(text):
    assert not is_manifest(text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has nothing, and no Pod"),
        (yaml.safe_dump(SETTINGS), "has ConfigMap, and no Pod"),
        (f"{TEXT}---\n{TEXT.replace('Deployment', 'deployment')}", "deployment web is not valid.*no such kind"),
        ("just words", "has no kind"),
        (TEXT.replace("64Mi", "64MB"), "Deployment web is not valid: memory: 64MB is not a quantity"),
        (TEXT.replace("memory", "memroy"), "memroy is not a resource"),
        (TEXT.replace("'2024-01-01'", "true"), r"spec.template.spec.nodeSelector.*Put the value in quotes"),
        (TEXT.replace("replicas: 3", "replicas: -1"), "negative"),
        (TEXT.replace("  name: web", "  name: web\n  namespace: ../x"), "cannot be a namespace's name"),
        (TEXT.replace("replicas: 3", "replicas: {{ .Values.count }}"), "render it first"),
        (TEXT.replace("  replicas", "\treplicas"), "at line 7.*not tabs"),
        (json.dumps(WEB)[:-1], "is not JSON"),
        (json.dumps(WEB).replace("web", "\\ud800"), "not valid Unicode"),
        ("a: " + "[" * 200, "nested too deeply"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
        ("#" * 2**20 + "\n", "larger than 1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(text, complaint):
    with pytest.raises(InvalidJob, match=complaint):
        read_job(Settings(), JobText(text))
