"""Every kind of source. A new scheduler is a folder beside this file and an entry here."""

from dashboard.sources.concourse.kind import CONCOURSE
from dashboard.sources.demo.kind import DEMO
from dashboard.sources.nomad.kind import NOMAD
from dashboard.sources.pushed.kind import PUSHED

KINDS = {kind.name: kind for kind in (NOMAD, CONCOURSE, PUSHED, DEMO)}
