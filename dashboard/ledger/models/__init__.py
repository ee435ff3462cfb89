from dashboard.ledger.models.nodes import NodeChange, NodeRecord
from dashboard.ledger.models.pools import AutoscaledPool
from dashboard.ledger.models.sources import Source, SourceState
from dashboard.ledger.models.waits import DiagnosisRecord, Tally, WaitRecord
from dashboard.ledger.models.work import AllocationRecord, HoldRecord, Phase, WorkRecord

__all__ = [
    "AllocationRecord",
    "AutoscaledPool",
    "DiagnosisRecord",
    "HoldRecord",
    "NodeChange",
    "NodeRecord",
    "Phase",
    "Source",
    "SourceState",
    "Tally",
    "WaitRecord",
    "WorkRecord",
]
