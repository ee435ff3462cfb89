from dashboard.sources.base import Kind

CONCOURSE = Kind("concourse", "Concourse", places_before_gate=False)
