"""A program that was written against a release keeps working, and the release's migrations are not edited."""

import pytest

from tests.releases.fixtures import RELEASES, read_json
from tests.releases.installation import Installation
from tests.releases.surface import breaks, describe, of_schema
from tests.releases.upgrading import upgrade_sqlite


@pytest.mark.cpu_bound
@pytest.mark.parametrize("release", RELEASES)
def test_nothing_that_a_release_offered_is_gone_or_narrower(release, tmp_path):
    installation = Installation(tmp_path)
    upgrade_sqlite(installation, release)
    schema, surface = describe(installation)
    released = of_schema(read_json(release, "schema")) | read_json(release, "surface")
    found = list(breaks(released, of_schema(schema) | surface))
    assert not found, "\n".join(found)


def changed(edit):
    """Returns what breaks if the first release's schema is edited in this way."""
    before, after = read_json(RELEASES[0], "schema"), read_json(RELEASES[0], "schema")
    edit(after["paths"], after["components"]["schemas"])
    return list(breaks(of_schema(before), of_schema(after)))


def first_event(paths):
    return paths["/api/v1/events/"]["post"]["requestBody"]["content"]["application/json"]["schema"]["items"]["oneOf"][0]


BREAKING = {
    "DELETE /api/v1/limits/ID/ is gone": lambda paths, _: paths["/api/v1/limits/{id}/"].pop("delete"),
    "GET /api/v1/waits/ > ?work is gone": lambda paths, _: paths["/api/v1/waits/"]["get"]["parameters"].pop(),
    "advice is gone": lambda _, types: types["Wait"]["properties"].pop("advice"),
    "advice changed its presence": lambda _, types: types["Wait"]["required"].remove("advice"),
    "advice changed its returns": lambda _, types: types["Wait"]["properties"]["advice"].update(nullable=True),
    "state changed its values": lambda _, types: types["Source"]["properties"]["state"]["enum"].pop(),
    "ttl changed its required": lambda _, types: types["AcquireRequest"]["required"].append("ttl"),
    "ttl changed its accepts": lambda _, types: types["AcquireRequest"]["properties"]["ttl"].pop("nullable"),
    "ttl changed its minimum": lambda _, types: types["AcquireRequest"]["properties"]["ttl"].update(minimum=1),
    "job changed its maxLength": lambda _, types: types["AcquireRequest"]["properties"]["job"].update(maxLength=9),
    "node.seen > state changed its choices": lambda paths, _: first_event(paths)["properties"]["state"]["enum"].pop(),
    "team is new and required": lambda _, types: types["ReleaseRequest"].update(
        required=["allocation", "team"], properties=types["ReleaseRequest"]["properties"] | {"team": {"type": "string"}}
    ),
}


@pytest.mark.parametrize("complaint", BREAKING)
def test_the_comparison_notices(complaint):
    found = changed(BREAKING[complaint])
    assert found
    assert all(complaint in sentence for sentence in found)


def test_the_comparison_allows_additions():
    def add(paths, types):
        paths["/api/v1/other/"] = paths["/api/v1/gate/acquire/"]
        types["Wait"]["properties"]["team"] = types["AcquireRequest"]["properties"]["team"] = {"type": "string"}
        types["Wait"]["required"].append("team")
        types["AcquireRequest"]["required"].remove("name")
        types["AcquireRequest"]["properties"]["job"]["maxLength"] *= 2
        first_event(paths)["properties"]["state"]["enum"].append("asleep")

    assert changed(add) == []
