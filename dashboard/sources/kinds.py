"""Lists every kind of source. To add a scheduler, make a folder beside this file and add its `Kind` here."""

from dashboard.sources.concourse.kind import CONCOURSE
from dashboard.sources.demo.kind import DEMO
from dashboard.sources.nomad.kind import NOMAD
from dashboard.sources.pushed.kind import PUSHED

KINDS = {kind.name: kind for kind in (NOMAD, CONCOURSE, PUSHED, DEMO)}
