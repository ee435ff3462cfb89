"""Prints the public surface of the whywait on Python's path, as JSON. It needs a database that has some of everything.

The surface maps the name of each thing to its traits, which `tests.releases.surface` compares. This file also runs
against other checkouts, so it imports nothing from the tests.
"""

import ast
import dataclasses
import enum
import hashlib
import inspect
import json
import os
import re
import typing
from collections.abc import Callable
from importlib import import_module, reload
from pathlib import Path
from unittest import mock

import click
import django
import msgspec
from celery import current_app
from django.apps import apps
from django.contrib.auth import get_user_model
from django.db import transaction
from django.http import QueryDict
from django.test import Client
from django.urls import get_resolver
from prometheus_client.parser import text_string_to_metric_families

from dashboard import facts
from dashboard.site.cli import main
from dashboard.sources.kinds import KINDS

PACKAGE = Path(facts.__file__).parent
MODULES = ("dashboard.facts", "dashboard.sources.base", "dashboard.sources.kinds")
VARIABLE = re.compile("(WHYWAIT|NOMAD|CONCOURSE|BUILD|DOCKER|DATABASE|REDIS)_[A-Z_]+")


def scalar(trait, value):
    return {trait: value} if isinstance(value, str | int | float) else {}


def commands(command, name):
    yield name, {}
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    context = click.Context(command, **command.context_settings)
    for parameter in command.get_params(context):
        traits = {"required": parameter.required, **scalar("default", parameter.default)}
        traits |= scalar("minimum", getattr(parameter.type, "min", None))
        traits |= scalar("maximum", getattr(parameter.type, "max", None))
        traits |= {"choices": list(parameter.type.choices)} if isinstance(parameter.type, click.Choice) else {}
        traits["accepts"] = ["many"] if parameter.multiple or parameter.nargs == -1 else []
        if parameter in arguments:
            yield f"{name} > argument {arguments.index(parameter) + 1}", traits
        else:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"{name} > {flag}", traits | {"type": "switch" if parameter.is_flag else "value"}
    if isinstance(command, click.Group):
        for word in command.list_commands(context):
            yield from commands(command.get_command(context, word), f"{name} > {word}")


class RecordingEnvironment(dict):
    def __init__(self, values):
        super().__init__(values)
        self.read = set()

    def __getitem__(self, name):
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name, default=None):
        self.read.add(name)
        return super().get(name, default)


def variables():
    """The server's variables are seen as it reads them. The clients would connect if run, so their code is read."""
    addresses = dict.fromkeys(("NOMAD_ADDR", "CONCOURSE_URL"), "https://example.invalid")
    with mock.patch("os.environ", RecordingEnvironment(os.environ | addresses)) as environment:
        reload(import_module("dashboard.site.settings"))
        for kind in KINDS.values():
            kind.from_environment(environment)
    nodes = (node for path in PACKAGE.glob("client/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    literals = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    for reader, names in (("server", environment.read), ("client", literals)):
        yield from ((f"{reader} variable {name}", {}) for name in filter(VARIABLE.fullmatch, names))


def routes(patterns, prefix="/"):
    for pattern in patterns:
        path = prefix + re.sub(r"\(\?P<\w+>[^)]*\)|<[\w:]+>", "ID", str(pattern.pattern)).strip("^$")
        yield from routes(pattern.url_patterns, path) if hasattr(pattern, "url_patterns") else [path]


def signed_in():
    client = Client(headers={"Host": "localhost"})
    client.force_login(
        get_user_model().objects.get(username="operator"), backend="django.contrib.auth.backends.ModelBackend"
    )
    return client


def pages():
    """Tries each route that neither the schema nor the recorded admin forms cover, and notes what a GET looks up."""
    for path in ("/healthz", "/readyz", "/api/docs/"):
        if signed_in().get(path).status_code == 200:
            yield f"GET {path}", {}
    for path in routes(get_resolver().url_patterns):
        if path.startswith(("/api/", "/admin/")) or path.endswith(".js"):  # A script's name holds its version.
            continue
        for method in ("GET", "POST"):
            spy = mock.patch.object(QueryDict, "__getitem__", autospec=True, side_effect=QueryDict.__getitem__)
            with transaction.atomic(), spy as look_up:
                status = signed_in().generic(method, path.replace("ID", "1")).status_code
                transaction.set_rollback(True)
            if status == 405 or (status == 404 and "ID" not in path):
                continue
            yield f"{method} {path}", {}
            # A template tries `query["urlencode"]` before `query.urlencode`.
            names = {call.args[1] for call in look_up.call_args_list} - set(dir(QueryDict))
            yield from ((f"GET {path} > ?{name}", {}) for name in names if method == "GET")


def metrics():
    for family in text_string_to_metric_families(signed_in().get("/metrics").text):
        yield f"metric {family.name}", {"type": family.type}
        for sample in family.samples:
            yield from ((f"metric {family.name} > {sample.name} > label {label}", {}) for label in sample.labels)
            if "le" in sample.labels:
                yield f"metric {family.name} > bucket {sample.labels['le']}", {}


def tasks():
    import_module("dashboard.site.celery")
    return ((f"Celery task {name}", {}) for name in current_app.tasks if not name.startswith("celery."))


def arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        traits = {"required": parameter.default is parameter.empty, **scalar("default", parameter.default)}
        if parameter.kind != parameter.KEYWORD_ONLY:
            traits["position"] = position
        yield f"{name} > {parameter.name}", traits | choices(parameter.annotation)


def choices(annotation):
    return {"choices": list(typing.get_args(annotation))} if typing.get_origin(annotation) is typing.Literal else {}


def python_object(name, value):
    yield name, scalar("value", value)
    if isinstance(value, enum.EnumType):
        yield from ((f"{name} > {key}", {"value": member.value}) for key, member in value.__members__.items())
    elif isinstance(value, type):
        if issubclass(value, msgspec.Struct | tuple) or dataclasses.is_dataclass(value):
            yield from arguments(name, value)
        for field, annotation in typing.get_type_hints(value).items():
            for option in (annotation, *typing.get_args(annotation)):
                if typing.get_origin(option) is Callable:
                    yield f"{name} > {field} > call", {"number of arguments": len(typing.get_args(option)[0])}
        if issubclass(value, Exception):
            yield from ((f"{name} > base {base.__name__}", {}) for base in value.__mro__[1:])
        for key, member in inspect.getmembers(value, lambda m: inspect.isfunction(m) or isinstance(m, property)):
            if not key.startswith("_") and key not in typing.get_type_hints(value):
                yield from python_object(f"{name} > {key}", member)
    elif inspect.isfunction(value):
        yield from arguments(name, value)
    elif isinstance(value, dict):
        yield from ((f"{name} > {key}", {}) for key in value)


def python_names():
    for module in map(import_module, MODULES):
        imports = [node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.ImportFrom)]
        foreign = {alias.name for node in imports if not node.module.startswith("dashboard") for alias in node.names}
        for name, value in vars(module).items():
            if not (name.startswith("_") or name in foreign or inspect.ismodule(value)):
                yield from python_object(f"{module.__name__}.{name}", value)
    for kind in KINDS.values():
        yield from ((f"option {option.name} of a {kind.name} source", {}) for option in kind.options)
    if callable(getattr(import_module("dashboard.site.asgi"), "application", None)):
        yield "dashboard.site.asgi.application", {}


def migrations():
    for app in apps.get_app_configs():
        for path in Path(app.path).glob("migrations/0*.py") if app.name.startswith("dashboard.") else ():
            yield f"migration {app.label}/{path.name}", {"SHA-256": hashlib.sha256(path.read_bytes()).hexdigest()}


if __name__ == "__main__":
    django.setup()
    parts = (commands(main, "whywait"), variables(), pages(), metrics(), tasks(), python_names(), migrations())
    surface = {name: traits for part in parts for name, traits in part}
    schema = signed_in().get("/api/schema/", headers={"Accept": "application/json"}).json()
    print(json.dumps({"surface": surface, "schema": schema}))
