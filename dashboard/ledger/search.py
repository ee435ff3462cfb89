"""Finds work by a pasted URL, a scheduler's id, a whole name or parts of names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from django.db import connection
from django.db.models import Q, QuerySet
from django.db.models.expressions import RawSQL

from dashboard.common.text_search import contains
from dashboard.common.viewer import Viewer
from dashboard.ledger.models import AllocationRecord, HoldRecord, JobAliasRecord, Source, WorkRecord
from dashboard.ledger.querysets import of_job, unindexed
from dashboard.sources.base import Locator
from dashboard.sources.kinds import KINDS

MOST_WORDS, MOST_TRIGRAMS, MOST_IDENTIFIED = 8, 64, 200
COMMON = 20_000  # With this many candidates, reading rows in order fills a page sooner than sorting them would.
CANDIDATES = "SELECT rowid FROM ledger_work_trigrams WHERE ledger_work_trigrams MATCH %s"
NOTHING = Q(pk__in=[])
SCHEME = re.compile(r"https?://", re.IGNORECASE)
HOST_AND_PATH = re.compile(r"(localhost|[\w.-]+\.([a-z]{2,}|[0-9]+)|\S+:[0-9]+)/\S*", re.IGNORECASE)
START_OF_ID = re.compile(r"(run-)?[0-9a-f]{8}[0-9a-f-]*")  # `whywait run` gives its ids this prefix.
ALLOCATION_NAME = re.compile(r"(.+\..+)\[[0-9]+\]")  # Nomad names an allocation `job.group[0]`.
UNKNOWN_URL = (
    "whywait does not understand this URL. It knows those of a job, allocation, evaluation, pipeline or build."
)


class WorkSearch(NamedTuple):
    """Holds what a search means. Its conditions are not narrowed to what a viewer may see."""

    text: str
    # This selects the `GroupTally` rows of dispatches that all match, so that they need not be counted one by one.
    families: Q
    located: QuerySet[WorkRecord] | None = None  # If the text is a URL or a qualified name, it means only this work.
    candidates: RawSQL | None = None
    with_id: Sequence[int] = ()

    @property
    def exact(self) -> bool:
        return self.located is not None

    @property
    def selective(self) -> bool:
        """Says whether an index finds the matches, so that a query had better begin with them."""
        return self.exact or self.candidates is not None

    def works(self, prefix: str = "") -> Q:
        """Selects the work that matches. `prefix` is the path from another model to its work."""
        if self.located is not None:
            return Q((f"{prefix}pk__in", self.located.values("pk")))
        found = containing(self.text, prefix)
        if self.candidates is not None:
            found &= Q((f"{prefix}pk__in", self.candidates))
        return found | Q((f"{prefix}pk__in", self.with_id)) if found and self.with_id else found


def is_url(text: str) -> bool:
    return bool(SCHEME.match(text))


def words_of(text: str) -> list[str]:
    """Splits a search into words. People write team/pipeline/job and job@namespace, and omit a pipeline's variables."""
    return [word.lstrip("#") for word in re.sub(r"/|\b@\b", " ", text).split()[:MOST_WORDS]]


def containing(text: str, prefix: str = "", job: str = "job") -> Q:
    """Selects work whose names contain every word. `prefix` is the path from another model to its work."""
    fields = [prefix + field for field in (job, "name", "namespace")]
    return Q(*(contains(fields, word) for word in words_of(text)))


def candidates_for(text: str) -> RawSQL | None:
    """Selects from SQLite's trigram index the ids of work that may contain the words, unless that would not help."""
    trigrams = [word[start : start + 3] for word in words_of(text) for start in range(len(word) - 2)]
    if not trigrams or connection.vendor != "sqlite":  # PostgreSQL uses its own index unasked.
        return None
    query = " ".join('"{}"'.format(trigram.replace('"', '""')) for trigram in trigrams[-MOST_TRIGRAMS:])
    with connection.cursor() as cursor:
        cursor.execute(f"{CANDIDATES} LIMIT 1 OFFSET {COMMON}", [query])
        return None if cursor.fetchone() else RawSQL(CANDIDATES, [query])


def matching(text: str) -> Q:
    """Selects the same work as `containing`, through an index."""
    return WorkSearch(text, NOTHING, candidates=candidates_for(text)).works()


def visible_work(viewer: Viewer) -> QuerySet[WorkRecord]:
    everything = WorkRecord.objects.select_related("source").order_by("-id")
    return viewer.visible(everything.alias(origin=unindexed("source")), "origin")


def find_work(viewer: Viewer, text: str) -> QuerySet[WorkRecord]:
    """Selects the work that a search means. If the viewer sees a job of exactly that name, only it matches."""
    text = text.strip()
    exact = visible_work(viewer).filter(of_job(text))
    if not is_url(text) and exact.exists():
        return exact
    return visible_work(viewer).filter(read_search(viewer, text).works())


def read_search(viewer: Viewer, text: str) -> WorkSearch:
    works = families = NOTHING
    for sources, locator in (*url_locators(text), *name_locators(text)):
        works |= located_work(sources, locator)
        if locator == Locator(locator.namespace, locator.job, locator.name) and locator.job:
            families |= Q(source__in=sources, parent=locator.job) & named(locator)
    found = visible_work(viewer).filter(works)
    # A job's own name may look like a URL without its scheme, or like any of the other forms.
    if is_url(text) or (found.exists() and not visible_work(viewer).filter(job=text).exists()):
        return WorkSearch(text, families, located=found)
    ids = work_with_id(list(Source.objects.values_list("pk", flat=True)), text)
    return WorkSearch(text, containing(text, job="parent"), candidates=candidates_for(text), with_id=ids)


def url_problem(text: str) -> str:
    """Explains why a search found nothing, if it looks like a URL that no kind of source can read."""
    return UNKNOWN_URL if (is_url(text) or HOST_AND_PATH.fullmatch(text)) and not any(url_locators(text)) else ""


def url_locators(text: str) -> Iterator[tuple[list[int], Locator]]:
    """Yields each way to read the text as a URL, with the ids of the sources that it may belong to."""
    if "/" not in text:
        return
    for kind in KINDS.values():
        locator = None
        with suppress(ValueError):
            locator = kind.locate(text if is_url(text) else f"http://{text}")
        if locator and any(locator):
            # With several installations the address tells them apart, but people may also know one by another name.
            addresses = dict(Source.objects.filter(kind=kind.name).values_list("pk", "address"))
            yield [pk for pk, address in addresses.items() if is_under(text, address)] or list(addresses), locator


def is_under(url: str, address: str) -> bool:
    return bool(address) and SCHEME.sub("", url, 1).startswith(SCHEME.sub("", address, 1).rstrip("/") + "/")


def name_locators(text: str) -> Iterator[tuple[list[int], Locator]]:
    """Yields each way to read the text as `job@namespace` or as an allocation's name. Either name may contain dots."""
    locators = []
    job, _, namespace = text.rpartition("@")
    if job and namespace:
        locators.append(Locator("" if namespace == "*" else namespace, job))
    if found := ALLOCATION_NAME.fullmatch(text):
        dots = [place for place, character in enumerate(found[1]) if character == "." and place]
        locators += [Locator("", found[1][:dot], found[1][dot + 1 :]) for dot in dots[-MOST_WORDS:]]
    if locators and not is_url(text):
        sources = list(Source.objects.values_list("pk", flat=True))
        yield from ((sources, locator) for locator in locators)


def named(locator: Locator) -> Q:
    return Q(**{field: value for field in ("namespace", "name") if (value := getattr(locator, field))})


def located_work(sources: list[int], locator: Locator) -> Q:
    found = Q(origin__in=sources) & named(locator)
    if key := locator.allocation or locator.alias:
        found &= Q(pk__in=work_with_id(sources, key))
    if locator.job:
        found &= of_job(locator.job)
    if locator.job_prefix:
        found &= Q(job__startswith=locator.job_prefix) & matching(locator.job_prefix)
    if locator.reference:
        found &= Q(reference=locator.reference, reference__gt="")
    return found


def work_with_id(sources: list[int], text: str) -> list[int]:
    """Returns the work that has an allocation or alias with this id. Eight characters of a hexadecimal id will do."""
    placed = AllocationRecord.objects.filter(having_id(sources, "key", text)).values_list("work", flat=True)
    held = HoldRecord.objects.filter(having_id(sources, "allocation", text)).values_list("work", flat=True)
    found = [*placed[:MOST_IDENTIFIED], *held[:MOST_IDENTIFIED]]
    aliases = JobAliasRecord.objects.filter(having_id(sources, "key", text))
    for source, namespace, job in aliases.values_list("source", "namespace", "job")[:MOST_WORDS]:
        works = WorkRecord.objects.alias(origin=unindexed("source")).filter(origin=source, namespace=namespace, job=job)
        found += works.values_list("pk", flat=True)[:MOST_IDENTIFIED]
    return found


def having_id(sources: list[int], field: str, text: str) -> Q:
    # A pushed allocation whose name another work has used is stored with `~` and hexadecimal digits after it.
    starts = [f"{text}~", text.lower()] if START_OF_ID.fullmatch(text.lower()) else [f"{text}~"]
    found = Q((field, text), source__in=sources)
    for start in starts:
        # An index serves the range, which holds every hexadecimal ending. It would not serve `startswith` alone.
        bounds = {f"{field}__gte": start, f"{field}__lt": f"{start}z", f"{field}__startswith": start}
        found |= Q(source__in=sources, **bounds)
    return found
