from dashboard.ledger.models import Source
from dashboard.ledger.writer import Changes


def follow_changes(source: Source, changes: Changes) -> None:
    pass
