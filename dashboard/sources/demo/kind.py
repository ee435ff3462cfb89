from dashboard.sources.base import Kind

DEMO = Kind("demo", "Simulated cluster", simulated=True)
