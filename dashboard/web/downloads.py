"""Links a page's list to the API's download of all its rows."""

from collections.abc import Container, Mapping
from urllib.parse import urlencode

from dashboard.common.moments import rfc3339


def csv_query(filters: Mapping[str, str], window: Mapping[str, float], parents: Container[str]) -> str:
    """A page's `job` covers its dispatches and the API's does not, so one of the rows' `parents` is sent as such."""
    named = {"parent" if name == "job" and value in parents else name: value for name, value in filters.items()}
    return "?" + urlencode(named | {end: rfc3339(time) for end, time in window.items()} | {"format": "csv"})
