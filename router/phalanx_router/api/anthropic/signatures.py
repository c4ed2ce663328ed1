"""The signatures of thinking blocks. Clients send back only a block that has one.

Ours prove nothing. They carry the reasoning that a client asked not to be shown, so that the next prompt has it.
"""

import base64

_PREFIX = "phalanx0"


def signature(hidden_reasoning: str) -> str:
    return _PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def hidden_reasoning(given: str) -> str:
    """Empty if the signature is another server's."""
    try:
        return (
            base64.b64decode(given.removeprefix(_PREFIX), validate=True).decode() if given.startswith(_PREFIX) else ""
        )
    except ValueError:
        return ""
