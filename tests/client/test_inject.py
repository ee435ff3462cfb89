import json
import re
import subprocess

import pytest
from click.testing import CliRunner

from dashboard.client import job_file
from dashboard.client.inject import inject
from dashboard.client.job_parts import GATE_SCRIPT
from tests.support.nomad import job, task
from tests.support.programs import ROOT, program

URL = "https://whywait.example.com"
ALL = ("--gate", "--avoid-busy", "--keep-logs")
S = 10**9


def run(given, *flags, url=URL):
    data = given if isinstance(given, bytes | str) else json.dumps(given)
    return CliRunner().invoke(inject, flags, input=data, env={"WHYWAIT_URL": url}, catch_exceptions=False)


def tasks(result):
    return {task["Name"]: task for task in json.loads(result.stdout)["TaskGroups"][0]["Tasks"]}


def gate_env(result):
    return tasks(result)["whywait-gate"]["Env"]


def test_injecting_twice_changes_nothing():
    once = run({"Job": job("web", type="service")}, *ALL).stdout
    assert run(once, *ALL).stdout == once
    assert once.count("whywait-gate") == once.count("whywait-keep-logs") == once.count("whywait_busy") == 1


def test_injecting_again_takes_the_new_address():
    again = run(run(job("web"), "--gate").stdout, "--gate", url="http://other:8000/")
    assert list(tasks(again)) == ["main", "whywait-gate"]
    assert gate_env(again)["WHYWAIT_GATE"] == "http://other:8000/api/v1/gate/nomad/nomad/"


def test_everything_else_passes_through():
    own = {"LTarget": "${node.class}", "RTarget": "big", "Operand": "=", "Weight": 5}
    given = {"Job": job("wéb ${x}", Affinities=[own], Future={"n": 2**80 + 1}), "EnforceIndex": True}
    given["Job"]["TaskGroups"].append({"Name": "second", "Tasks": [task()]})
    result = json.loads(run(given, *ALL).stdout)
    for group in result["Job"]["TaskGroups"]:
        assert [group["Tasks"].pop()["Name"] for _ in range(2)] == ["whywait-keep-logs", "whywait-gate"]
    assert result["Job"]["Affinities"].pop()["Weight"] == -100
    assert result == given


def test_fractions_are_not_rounded():
    text = json.dumps(job("web", Odd="X")).replace('"X"', "[0.10000000000000000000001, 1e400]")
    assert re.search(r"0\.10000000000000000000001,\s+1e400", run(text, "--gate").stdout)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_the_same_job(encoding):
    saved = json.dumps(job("wéb"), indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert run(saved, *ALL).stdout == run(job("wéb"), *ALL).stdout


def test_names_are_read_in_any_case_as_nomad_does():
    given = {"job": {"type": "batch", "taskgroups": [{"name": "g", "tasks": [{"name": "main"}]}]}}
    (group,) = json.loads(run(given, "--gate").stdout)["job"]["taskgroups"]
    assert list(group) == ["name", "tasks"]
    assert group["tasks"][1]["Env"]["WHYWAIT_MAX_WAIT"] == "0"


@pytest.mark.parametrize(
    ("kind", "of_job", "of_group", "flags", "seconds"),
    [
        ("batch", {}, {}, [], 0),
        ("sysbatch", {}, {}, ["--max-wait=900"], 900),
        (None, {}, {}, [], 145),
        ("service", {}, {}, ["--max-wait=900"], 145),
        ("service", {}, {}, ["--max-wait=30"], 30),
        ("service", {"Update": {"HealthyDeadline": 60 * S}}, {"Update": {"HealthyDeadline": None}}, [], 25),
        ("service", {"Update": {"HealthyDeadline": 60 * S}}, {"Update": {"HealthyDeadline": 90 * S}}, [], 40),
        ("service", {}, {"Update": {"HealthyDeadline": 3600 * S, "ProgressDeadline": 0}}, [], 145),
        ("service", {"Migrate": {"HealthyDeadline": 3600 * S}}, {"Update": {"HealthyDeadline": 3600 * S}}, [], 295),
        ("service", {}, {"Update": {"MinHealthyTime": 280 * S}}, [], 10),
        ("service", {}, {"Update": {"HealthyDeadline": 11 * S}}, [], 1),
        ("service", {}, {"Update": {"HealthyDeadline": 10**400}}, [], 145),
        ("system", {}, {"Update": {"HealthyDeadline": 3610 * S, "ProgressDeadline": 0}}, [], 1800),
    ],
)
def test_the_wait_ends_before_the_health_deadlines(kind, of_job, of_group, flags, seconds):
    result = run(job("web", type=kind, group=of_group, **of_job), "--gate", *flags)
    assert gate_env(result)["WHYWAIT_MAX_WAIT"] == str(seconds)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (job("j", task(), task("fetch", Lifecycle={"Hook": "prestart"})), "downloads are not held: fetch"),
        (job("j", group={"Services": [{"Connect": {"SidecarService": {}}}]}), "the Connect proxy"),
        (job("j", task(Driver="docker")), "only on nodes that have the raw_exec driver"),
        (job("j", type="service"), "waits at most 2 min 25 s"),
        (job("j", group={"Networks": [{"Mode": "bridge"}]}), "cannot reach whywait on loopback"),
        (job("j", task(LogConfig={"Disabled": True})), "no logs to keep for main"),
    ],
)
def test_it_warns_of_what_it_cannot_hold(spec, words):
    result = run(spec, *ALL, url="http://127.0.0.1:8000")
    assert words in result.stderr
    assert "whywait-gate" in tasks(result)


def test_a_plain_batch_job_draws_no_warning():
    assert run(job("j"), *ALL).stderr == ""
    assert "WHYWAIT_URL is not set" in run(job("j"), "--gate", url="").stderr


@pytest.mark.parametrize("kind", ["system", "sysbatch"])
def test_a_system_job_gets_no_affinity(kind):
    result = run(job("j", type=kind), "--avoid-busy")
    assert json.loads(result.stdout) == job("j", type=kind)
    assert "rejects its affinities" in result.stderr


def test_a_windows_group_is_left_alone_and_its_name_stays_text():
    rule = {"LTarget": "${attr.kernel.name}", "RTarget": "windows", "Operand": "="}
    result = run(job("j", group={"Name": "\x1b[2Jg"}, Constraints=[rule]), "--gate", "--keep-logs")
    assert list(tasks(result)) == ["main"]
    assert 'Group " [2Jg" runs on Windows' in result.stderr


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (" \n", "Standard input is empty"),
        ('job "web" {}', "nomad job run -output"),
        (b'{"Job": "\xe9"}', "not JSON"),
        ('{"Job": NaN}', "NaN is not a JSON value"),
        ("[]", "no TaskGroups"),
        ({"Job": 3}, "Job must be an object"),
        ({"TaskGroups": [3]}, "TaskGroups must be a list of objects"),
        ({"TaskGroups": [{"Name": "g"}]}, "TaskGroups[0].Tasks is empty"),
        ({"Job": job("j", type="service", Update={"HealthyDeadline": "5m"})}, "Job.Update.HealthyDeadline must be"),
        (job("j", task("whywait-gate")), "Rename it"),
        (job("\ud800"), "not valid Unicode"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * (job_file.LARGEST + 1), "larger than 16 MB", id="large"),
    ],
)
def test_bad_input_names_its_cause_and_prints_no_job(given, words):
    result = run(given, *ALL)
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr


@pytest.mark.parametrize(
    "url", ["whywait:8000", "ftp://w", "http://me:secret@w", "http://w/?a=1", "http://${x}/", "http://w:x"]
)
def test_an_address_that_cannot_go_into_a_job_is_refused(url):
    result = run(job("j"), "--gate", url=url)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "WHYWAIT_URL" in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize("driver", ["raw_exec", "exec", "docker", "podman"])
def test_both_tasks_use_the_driver_and_injecting_again_changes_it(driver):
    before = run(job("j", task(Driver=driver)), *ALL, "--driver", "docker", "--image", "old").stdout
    result = run(before, *ALL, "--driver", driver)
    assert [each["Driver"] for each in tasks(result).values()] == [driver] * 3
    assert (result.stderr, '"old"' in result.stdout) == ("", False)


@pytest.mark.parametrize("driver", ["docker", "podman"])
def test_a_container_runs_the_script_in_place_of_its_images_entrypoint(driver):
    image = "example.com:5000/tools/curl@sha256:" + "0" * 64
    result = run(job("j"), *ALL, "--driver", driver, "--image", image, url="http://localhost:8000")
    gate = tasks(result)["whywait-gate"]
    assert gate["Config"] == {"image": image, "entrypoint": ["/bin/sh", "-c"], "args": [GATE_SCRIPT]}
    assert tasks(result)["whywait-keep-logs"]["Config"]["image"] == image
    assert gate["LogConfig"].get("Disabled", False) is (driver == "docker")
    assert "in a container, from which it cannot reach whywait on loopback" in result.stderr
    assert "To avoid that, use --driver raw_exec." in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gate", "--driver", "java"], "'java' is not one of"),
        (["--gate", "--image", "curl"], "--image needs --driver docker"),
        (["--gate", "--driver", "exec", "--image", "curl"], "--image needs --driver docker"),
        (["--gate", "--driver", "docker", "--image", ""], "an image's name"),
        (["--gate", "--driver", "docker", "--image", "${NOMAD_DC}"], "an image's name"),
        (["--avoid-busy", "--driver", "exec"], "adds none"),
    ],
)
def test_a_driver_or_image_that_would_not_be_used_is_refused(flags, words):
    result = run(job("j"), *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_it_asks_what_to_add():
    assert "Choose at least one" in run(job("j")).stderr


def stated(value):
    """Without the fields that Nomad's parser prints as unset."""
    if isinstance(value, dict):
        return {key: stated(item) for key, item in value.items() if item}
    return [stated(item) for item in value] if isinstance(value, list) else value


def test_the_documented_hcl_is_what_inject_adds(tmp_path):
    def parsed(of_job, of_group):
        main = 'task "main" {\n driver = "raw_exec"\n}'
        (tmp_path / "job.hcl").write_text(f'job "j" {{\n{of_job}\ngroup "g" {{\n{main}\n{of_group}\n}}\n}}')
        return subprocess.check_output([program("nomad"), "job", "run", "-output", tmp_path / "job.hcl"])

    gate, keep_logs, affinity = re.findall(r"```hcl\n(.*?)```", (ROOT / "docs/inject.md").read_text(), re.DOTALL)
    injected = run(parsed("", ""), *ALL).stdout
    assert stated(json.loads(injected)) == stated(json.loads(parsed(affinity, gate + keep_logs)))
