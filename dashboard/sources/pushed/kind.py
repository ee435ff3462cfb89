from dashboard.sources.base import Kind

PUSHED = Kind("pushed", "Pushed events", takes_events=True)
