from dashboard.sources.base import Kind

NOMAD = Kind("nomad", "Nomad")
