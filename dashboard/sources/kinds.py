"""Lists every kind of source. To add a scheduler, make a folder beside this file and add its `Kind` here."""

from dashboard.explain.dialect import Dialect
from dashboard.sources.base import Kind
from dashboard.sources.concourse.kind import CONCOURSE
from dashboard.sources.demo.kind import DEMO
from dashboard.sources.kubernetes.kind import KUBERNETES
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from dashboard.sources.nomad.kind import NOMAD
from dashboard.sources.pushed.kind import PUSHED

KINDS = {kind.name: kind for kind in (NOMAD, CONCOURSE, KUBERNETES, PUSHED, DEMO)}


def dialect_of(kind: Kind) -> Dialect:
    """Returns a kind's dialect. Connectors that were written before there were dialects use Nomad's operators."""
    return kind.dialect or NOMAD_DIALECT
