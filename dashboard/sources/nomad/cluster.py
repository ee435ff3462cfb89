"""Adds what whywait has learnt of a region's servers to its tracked nodes and needs."""

from dashboard.explain.tracking import NeedTracker
from dashboard.sources.nomad.dialect import NOMAD_DIALECT
from dashboard.sources.nomad.needs import has_old_accounting
from dashboard.sources.nomad.quotas import NamespaceUse


class Cluster(NeedTracker):
    def __init__(self) -> None:
        super().__init__(NOMAD_DIALECT)
        self.old_accounting = False  # The servers add up a group's tasks in the old way that `needs.peak` describes.
        self.new_version_seen = False
        self.preemption: dict[str, bool] = {}  # This says for each type of job whether it preempts, if that is known.
        self.namespace_use = NamespaceUse(self.table)

    def note_version(self, version: str) -> None:
        """Takes note of a server's or a client's version. Servers are upgraded first, so any new version settles it."""
        if version and not self.new_version_seen:
            self.old_accounting = has_old_accounting(version)
            self.new_version_seen = not self.old_accounting
