from dashboard.ledger.models.nodes import Node, NodeChange
from dashboard.ledger.models.sources import Source, State
from dashboard.ledger.models.waits import Diagnosis, Tally, Wait
from dashboard.ledger.models.work import Allocation, Hold, Phase, Work

__all__ = ["Allocation", "Diagnosis", "Hold", "Node", "NodeChange", "Phase", "Source", "State", "Tally", "Wait", "Work"]
