"""Streams a replay to a page as JSON Lines: its progress, and last its result as HTML."""

import json
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import closing
from typing import Any

from asgiref.sync import sync_to_async
from django import forms
from django.http import HttpRequest, HttpResponse, HttpResponseBase, QueryDict, StreamingHttpResponse
from django.template.loader import render_to_string
from django.views.decorators.http import require_POST

from dashboard.common.viewer import Viewer
from dashboard.ledger.models import Source
from dashboard.ledger.queries.sources import all_sources
from dashboard.web.delays import figures
from dashboard.web.pages import signed_in_viewer
from dashboard.whatif.questions import Comparison, Question, ReplayProgress, Unanswerable
from dashboard.wording import duration, precise

JSON_LINES = "application/x-ndjson"


def line(**fields: Any) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def problem(message: str) -> bytes:
    return line(html=render_to_string("capacity/problem.html", {"message": message}))


def cleaned(form: forms.BaseForm) -> dict[str, Any]:
    for name, messages in form.errors.items():
        raise Unanswerable(name, f"{form[name].label}: {messages[0]}" if name in form.fields else str(messages[0]))
    return form.cleaned_data


def source_with_id(viewer: Viewer, pk: str) -> Source:
    for source in all_sources(viewer):
        if str(source.pk) == pk:
            return source
    raise Unanswerable("source", "Choose a source.")


def result(question: Question, answer: Comparison) -> bytes:
    rows = {"What happened": answer.actual, "Replayed unchanged": answer.replayed, "With the change": answer.changed}
    context = {
        "question": question,
        "answer": answer,
        "length": duration(question.until - question.since),
        "rows": [(label, figures(summary)) for label, summary in rows.items()],
        "p95": {name: precise(getattr(answer, name).p95) for name in ("actual", "replayed", "changed")},
        "p50": {name: precise(getattr(answer, name).p50) for name in ("actual", "replayed")},
        "mean_hold": precise(answer.held.seconds / (answer.held.starts or 1)),
        "longest_hold": precise(answer.held.longest),
    }
    return line(html=render_to_string("capacity/result.html", context))


def lines(question: Question) -> Generator[bytes, None, None]:
    from dashboard.whatif import running  # This loads NumPy, which is large.

    try:
        with closing(running.replay_steps(question, patience=0)) as steps:
            for step in steps:
                yield line(**step._asdict()) if isinstance(step, ReplayProgress) else result(question, step)
    except running.ReplaysBusy:
        yield line(share=0, text="Waiting for other replays to end", retry=True)
    except Unanswerable as error:
        yield problem(error.message)
    except running.ReplayUnavailable as error:
        yield problem(str(error))


async def stream_async(chunks: Generator[bytes, None, None]) -> AsyncIterator[bytes]:
    """Yields each chunk at once. Under ASGI, Django would read a synchronous iterator to its end before sending."""
    try:
        while chunk := await sync_to_async(lambda: next(chunks, b""))():
            yield chunk
    finally:
        await sync_to_async(chunks.close)()


def replay_view(read: Callable[[Viewer, QueryDict], Question]) -> Callable[[HttpRequest], HttpResponseBase]:
    """Makes a view from a function that reads a question out of a posted form."""

    @require_POST
    def view(request: HttpRequest) -> HttpResponseBase:
        viewer = signed_in_viewer(request)
        if not viewer.scopes:  # A replay costs seconds of CPU, so public visitors may not ask for one.
            return HttpResponse(problem("Sign in to replay the past."), JSON_LINES, status=403)
        try:
            chunks = lines(read(viewer, request.POST))
        except Unanswerable as error:
            return HttpResponse(problem(error.message), JSON_LINES, status=400)
        content = stream_async(chunks) if hasattr(request, "scope") else chunks
        return StreamingHttpResponse(content, JSON_LINES, headers={"X-Accel-Buffering": "no"})

    return view
