import pytest
from django.apps import apps

from dashboard.delays.tasks import measure_batch
from dashboard.ingest import ingest
from dashboard.ledger import deletion
from dashboard.ledger.models import Source, WaitRecord, WorkRecord
from tests.support import events
from tests.support.facts import queue


def test_a_large_source_stops_at_once_and_goes_a_batch_at_a_time(source, client_with, api, monkeypatch):
    other = Source.objects.create(name="other", kind="pushed")
    ingest(other.pk, [queue(0)])
    builds = [events.ended(3, f"a{n}", name=str(n), outcome="failed", log="oops") for n in range(30)]
    events.push(client_with("ingest", source=source), events.seen(0), events.waiting(0, "queued"), *builds)
    api.post("/api/v1/gate/acquire/", {"source": "ci", "job": "j", "name": "n", "allocation": "x"}, "application/json")
    measure_batch()
    monkeypatch.setattr(deletion, "SHORT_BATCH", 20)

    deletion.delete_source(source.pk)
    assert WorkRecord.objects.filter(source=source).exists()
    assert Source.objects.get(pk=source.pk).detail == "It is being deleted."
    assert api.get("/api/v1/demand/").status_code == 200
    with pytest.raises(Source.DoesNotExist):
        ingest(source.pk, [queue(1)])
    successor = Source.objects.create(name="ci", kind="pushed")

    deletion.continue_deletions(600)
    assert set(Source.objects.all()) == {other, successor}
    owned = [model for model in apps.get_models() if any(field.related_model is Source for field in model._meta.fields)]
    assert [model for model in owned if model.objects.filter(source=source.pk).exists()] == []
    assert WaitRecord.objects.get().source == other
