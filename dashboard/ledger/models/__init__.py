from dashboard.ledger.models.aliases import JobAliasRecord
from dashboard.ledger.models.changes import SourceChange
from dashboard.ledger.models.groups import GroupTally
from dashboard.ledger.models.nodes import NodeChange, NodeRecord
from dashboard.ledger.models.pools import AutoscaledPool
from dashboard.ledger.models.sources import Source, SourceState
from dashboard.ledger.models.waits import DiagnosisRecord, Tally, WaitRecord
from dashboard.ledger.models.work import AllocationRecord, HoldRecord, Phase, WorkRecord

__all__ = [
    "AllocationRecord",
    "AutoscaledPool",
    "DiagnosisRecord",
    "GroupTally",
    "HoldRecord",
    "JobAliasRecord",
    "NodeChange",
    "NodeRecord",
    "Phase",
    "Source",
    "SourceChange",
    "SourceState",
    "Tally",
    "WaitRecord",
    "WorkRecord",
]
