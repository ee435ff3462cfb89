"""Lets code that speaks httpx call Django's test client, so that it needs no server."""

import httpx


def httpx_client(client):
    def handle(request):
        path, content_type = request.url.raw_path.decode(), request.headers.get("Content-Type", "")
        reply = client.generic(request.method, path, request.content, content_type)
        return httpx.Response(reply.status_code, content=reply.getvalue())

    return httpx.Client(base_url="http://testserver/api/v1/", transport=httpx.MockTransport(handle))
