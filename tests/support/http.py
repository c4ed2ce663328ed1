import json


def events_of(response):
    """The JSON events of a server-sent stream, and "[DONE]" as it is."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
    payloads = [block.removeprefix("data: ") for block in response.text.split("\n\n")[:-1]]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]
