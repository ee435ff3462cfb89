from dashboard import facts
from tests.support.facts import T, allocation, key

DAY = 86400


def failure(name="a", at=0, cause="Exit Code: 1", *, work=None, node="n1", **more):
    return facts.Failure(work or key(), name, T + at, cause, node, **more)


def tail(name="a", text="", stream="stderr", missing=""):
    return facts.LogTail(name, "main", stream, text, missing)


def event(at, type="Started", message=""):
    return facts.TaskEvent(T + at, "main", type, message)


def ended(name, at, outcome="failed", **more):
    return allocation(name, at, None, ended=at, outcome=outcome, **more)
