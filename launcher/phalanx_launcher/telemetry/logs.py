"""Log lines on standard error, as text or JSON. Whatever a record has in `extra` becomes fields."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_OUR_PACKAGES = ("phalanx_launcher", "phalanx_router", "phalanx_shard")


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, Any] = {key: value for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES}
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"time": time, "level": record.levelname, "process": self._process, "message": record.getMessage()}
            return json.dumps(line | fields | ({"traceback": traceback} if traceback else {}), default=str)
        pairs = "".join(f" {key}={_as_text(value)}" for key, value in fields.items())
        return f"{time} {record.levelname:7} {self._process}: {record.getMessage()}{pairs}\n{traceback}".rstrip()


def _as_text(value: object) -> str:
    """Quoted as in logfmt where it could otherwise be read as several fields, or as another line."""
    text = str(value)
    return json.dumps(text) if not text.isprintable() or any(mark in text for mark in ' "=') else text


def configure(process: str, level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, as_json))
    threshold = logging.getLevelNamesMapping()[level.upper()]
    # Libraries are heard only from warnings up: their debug lines may quote requests.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(threshold)
