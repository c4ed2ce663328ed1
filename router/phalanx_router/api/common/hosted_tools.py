"""Hosted tools, such as web search, which the API's vendor runs and this server cannot.

Coding agents declare them in every request, so they are left out of the prompt and reported, not refused.
"""

import logging
from collections.abc import Iterable
from urllib.parse import quote

from phalanx_router.errors import quoted

logger = logging.getLogger(__name__)

IGNORED_TOOLS_HEADER = "x-phalanx-ignored-tools"
_MAX_HEADER_CHARACTERS = 1024  # proxies refuse a reply whose headers pass 4 KiB


def report_ignored_tools(request_id: str, tool_types: Iterable[str]) -> dict[str, str]:
    """Logs the types of the tools that were left out, and returns the reply's header for them, if there are any."""
    # Percent-encoded, so that a caller's word can neither end a header nor forge a log line.
    names = ",".join(dict.fromkeys(quote(quoted(each), safe="", errors="replace") for each in tool_types))
    if not names:
        return {}
    if len(names) > _MAX_HEADER_CHARACTERS:
        names = names[:_MAX_HEADER_CHARACTERS].rpartition(",")[0] + ",..."
    logger.info("hosted tools were left out of the prompt", extra={"request_id": request_id, "ignored_tools": names})
    return {IGNORED_TOOLS_HEADER: names}
