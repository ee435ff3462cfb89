"""Fails any test in which a view, a serializer or a template runs a query itself, rather than a query function."""

import sys
from functools import cache
from pathlib import Path

from django.template.base import Template

from tests.support.cpu import call_with_large_stack
from tests.support.programs import ROOT

VIEW_FOLDERS = (f"{ROOT}/api/", f"{ROOT}/dashboard/web/")
SOURCE_FOLDERS = (f"{ROOT}/api/", f"{ROOT}/dashboard/")
SIGN_IN_LIBRARIES = ("/django/contrib/auth/", "/django/contrib/sessions/", "/axes/")
RENDER = Template.render.__code__
TEST_CALL = call_with_large_stack.__code__  # Only pytest's own frames lie beyond this one.


@cache
def owner_of(file):
    if any(library in file for library in SIGN_IN_LIBRARIES):
        return "sign-in"
    return "whywait" if file.startswith(SOURCE_FOLDERS) else None


def culprit(frame):
    """Names the view, serializer or template that is running a query from this frame, if one is."""
    caller = template = serializer = None
    while frame and frame.f_code is not TEST_CALL:
        code = frame.f_code
        if caller is None and (owner := owner_of(code.co_filename)):
            if owner == "sign-in":
                return None
            caller = f"{code.co_filename}:{frame.f_lineno}"
        if code is RENDER:
            template = frame.f_locals["self"].name or "without a name"
        if code.co_name == "to_representation":
            serializer = type(frame.f_locals["self"]).__name__
        frame = frame.f_back
    if template and not template.startswith("admin/"):
        return f"The template {template}"
    if serializer:
        return f"The serializer {serializer}"
    return Path(caller).relative_to(ROOT).as_posix() if caller and caller.startswith(VIEW_FOLDERS) else None


class DirectReads(list):
    """Collects the offending queries, because a template or a view could swallow an exception."""

    def __call__(self, execute, sql, *arguments):
        # `@atomic` opens and closes its savepoint outside the function that it decorates.
        if not sql.startswith(("SAVEPOINT", "RELEASE SAVEPOINT")) and (found := culprit(sys._getframe(1))):
            self.append(f"{found} ran {sql[:200]}")
        return execute(sql, *arguments)
