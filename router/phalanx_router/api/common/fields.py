"""The base class and field types of JSON bodies that refuse unknown fields."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

# Or a long list of wrong items would be reported item by item.
FAIL_FAST = Field(fail_fast=True)
Strings = Annotated[list[str], FAIL_FAST]
TokenIds = Annotated[list[StrictInt], FAIL_FAST]
MAX_FIELDS = 100


def hint(default: Any = None) -> Any:
    """A field that clients send for another server's sake, and that cannot change an answer."""
    return Field(default=default, description="A hint. It changes nothing, and is not recorded.")


def check_count(count: int, most: int, things: str) -> None:
    """Bodies are validated on the event loop, at microseconds per object or error, so these are counted first."""
    if count > most:
        raise ValueError(f"it has more than {most} {things}")


def lists_in(objects: Iterable[Any], *keys: str) -> list[list[Any]]:
    """The lists that these objects have under these keys, in JSON that has not been validated yet."""
    values = (each.get(key) for each in objects if isinstance(each, dict) for key in keys)
    return [value for value in values if isinstance(value, list)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        check_count(len(given), MAX_FIELDS, "fields")
        return {key: value for key, value in given.items() if value is not None}
