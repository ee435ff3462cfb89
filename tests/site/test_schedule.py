from importlib import import_module
from pathlib import Path

import pytest

import dashboard
from dashboard.common.overlap import skip_if_running
from dashboard.site.celery import app
from dashboard.site.expiry import EXPIRIES


def modules_named(name):
    apps = [path.parent.name for path in Path(dashboard.__file__).parent.glob(f"*/{name}.py")]
    return [import_module(f"dashboard.{label}.{name}") for label in apps if label != "site"]


def test_the_sweep_is_given_the_expiry_of_every_app():
    assert {*EXPIRIES.of_apps, *EXPIRIES.of_ledger} == {module.expired for module in modules_named("expiry")}


def test_the_tasks_of_every_app_are_scheduled():
    assert modules_named("tasks")
    assert {name for name in app.tasks if name.startswith("dashboard.")} == set(app.conf.beat_schedule)


def test_a_call_is_skipped_only_while_another_runs():
    calls = []

    @skip_if_running
    def task():
        calls.append("outer")
        task()
        raise ZeroDivisionError

    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            task()
    assert calls == ["outer", "outer"]
