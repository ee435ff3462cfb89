from django.apps import AppConfig
from django.db.backends.sqlite3.base import DatabaseWrapper


class LedgerConfig(AppConfig):
    name = "dashboard.ledger"

    def ready(self) -> None:
        # Django splits a bulk insert at 999 parameters, which was SQLite's limit before 3.32. Search needs 3.34.
        DatabaseWrapper.features_class.max_query_params = 32_766  # type: ignore[method-assign, assignment]
