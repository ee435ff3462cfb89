from dashboard.limits.models import Ticket


class Caller:
    """Uses one source's gate through an in-process client."""

    def __init__(self, client, source):
        self.client, self.source = client, source

    def post(self, route, **body):
        return self.client.post(f"/api/v1/{route}", {"source": self.source.name} | body, "application/json")

    def limit(self, kind="active", per="node", **more):
        reply = self.post("limits/", kind=kind, per=per, **more)
        assert reply.status_code == 201, reply.content
        return reply.json()["id"]

    def ask(self, allocation, node=None, job="build", name="g", **more):
        """The node when it is granted, and otherwise the position."""
        reply = self.post("gate/acquire/?wait=0", allocation=allocation, node=node, job=job, name=name, **more)
        self.last = reply.json()
        return self.last[{200: "node", 202: "position"}[reply.status_code]]

    def release(self, allocation):
        return self.post("gate/release/", allocation=allocation).json()["released"]

    def stage(self, allocation):
        return Ticket.objects.filter(source=self.source, allocation=allocation).latest("id").stage
