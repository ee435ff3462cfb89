"""Which workers a step asks for, and how names and URLs are read."""

import pytest

from dashboard.client.concourse_names import job_name
from dashboard.sources.base import Locator
from dashboard.sources.concourse import wire
from dashboard.sources.concourse.capacity import requirements_of
from dashboard.sources.concourse.pipelines import digest
from dashboard.sources.concourse.steps import Leaf, Step
from dashboard.sources.concourse.urls import locate
from dashboard.sources.concourse.workers import Fleet, WorkerRequirements

IMAGE = {"platform": "linux", "image_resource": {"type": "git", "tags": ["dmz"]}}
PLAN = [
    {"task": "train", "tags": ["gpu"], "config": IMAGE, "ensure": {"put": "chat", "tags": ["out"]}},
    {"do": [{"try": {"task": "inner", "file": "t.yml"}}], "tags": ["big"]},
    {"task": "varied", "tags": ["((zone))"]},
    {"task": "twice", "tags": ["a"]},
    {"task": "twice"},
    {"task": "test-((.:python))", "tags": ["py"], "across": [{"var": "python", "values": ["3.12"]}]},
]
TYPES = [{"name": "slack", "type": "git"}, {"name": "git", "type": "registry-image"}]
PIPELINE = digest({"jobs": [{"name": "job", "plan": PLAN}], "resource_types": TYPES})


@pytest.mark.parametrize(
    ("leaf", "image", "wanted"),
    [
        (Leaf("task", "train"), None, WorkerRequirements("main", ("gpu",), "linux", is_task=True)),
        (
            Leaf("task", "train"),
            Leaf("get", "image", "git"),
            WorkerRequirements("main", ("dmz",), type="registry-image"),
        ),
        (Leaf("get", "chat", "slack"), None, WorkerRequirements("main", ("out",), type="registry-image")),
        (Leaf("task", "inner"), None, WorkerRequirements("main", ("big",), is_task=True)),
        (Leaf("task", "varied"), None, WorkerRequirements("main", None, is_task=True)),
        (Leaf("task", "test-3.12"), None, WorkerRequirements("main", ("py",), is_task=True)),
        (Leaf("task", "renamed"), None, WorkerRequirements("main", None, is_task=True)),
        (Leaf("task", "twice"), None, WorkerRequirements("main", None, is_task=True)),
    ],
)
def test_what_a_step_asks_for(leaf, image, wanted):
    step = Step("s", leaf, waiting_part="s/image-get" if image else "s")
    assert requirements_of(wire.Build(1, "main", "1", "started", "job"), step, image or leaf, PIPELINE) == wanted


@pytest.mark.parametrize(
    ("asked", "lack"),
    [
        ("resource type 's3'", "no worker that team main may use has resource type s3"),
        ("platform 'darwin', tag 'gpu'", "no one worker has platform darwin and tag gpu together"),
        ("platform 'linux'", "the step has no tags, and every worker with platform linux takes only tagged steps"),
        ("platform 'darwin'", "the version of 1 matching worker does not go with the web node's"),
        ("platform 'linux', tag 'gpu'", ""),
    ],
)
def test_what_no_worker_has(asked, lack):
    workers = [
        wire.Worker("a", "running", "linux", "", "2.5", ("gpu",)),
        wire.Worker("b", "running", "darwin", "", "2.4"),
    ]
    fleet = Fleet(workers, {}, frozenset(), "2.5", admin=False)
    assert fleet.explain_no_workers("main", f"no workers satisfying: {asked}, version: '2.5'") == lack


def test_a_teams_tagged_worker_hides_no_shared_one_from_a_step_of_unknown_tags():
    workers = [
        wire.Worker("own", "running", "linux", "main", "2.5", ("gpu",)),
        wire.Worker("shared", "running", "linux", "", "2.5"),
    ]
    match = Fleet(workers, {}, frozenset(), "2.5", admin=False).match(
        WorkerRequirements("main", None, "linux", is_task=True)
    )
    assert (match.workers, match.passed_over, match.sure) == (workers, [], False)


@pytest.mark.parametrize(
    ("variables", "written"),
    [
        ({"b": "main", "a": {"y": 1, "x": True}}, "a.x:true,a.y:1,b:main"),
        ({"v": "1.2", "w": "1.2.3", "x": "true", "y": "", "z": "a b"}, 'v:"1.2",w:1.2.3,x:"true",y:"",z:"a b"'),
        ({"a.b": ["é", None]}, '"a.b":["é",null]'),
    ],
)
def test_an_instance_is_named_as_fly_does(variables, written):
    assert job_name("p", variables, "j") == f"p/{written}/j"


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("/teams/a%20b/pipelines/p/jobs/j/builds/latest/", Locator("a b", "p/j")),
        ("/teams/t/pipelines/p/jobs/j?vars=%7B%22n%22:1%7D", Locator("t", "p/n:1/j")),
        ("/api/v1/teams/t/pipelines/p/jobs/j/builds/2?vars.a.b=1&vars.a.c=2", Locator("t", "p/a.b:1,a.c:2/j", "2")),
        ("/builds/17", Locator(reference="17")),
        ("/teams/t/pipelines/p/jobs/j?vars=1", None),
        ("/teams/t/pipelines/p/jobs/j?vars.a=1&vars.a.b={", None),
        ("/teams/t/pipelines/p/jobs/j?vars.=1", None),
        ("/ui/jobs/web@default", None),
    ],
)
def test_a_url_is_read(path, found):
    assert locate("https://ci.example.com" + path) == found
