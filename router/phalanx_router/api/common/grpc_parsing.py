"""Parsing a caller's gRPC message within bounds.

Two bytes on the wire make an empty part, which takes a hundred in memory, and the event loop waits for the parser.
"""

import asyncio
from functools import cache
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessages

from phalanx_router.errors import InvalidRequestError

MAX_PARTS = 1 << 21
_SMALLEST_PART_BYTES = 2
_PART_TYPES = (Field.TYPE_MESSAGE, Field.TYPE_STRING, Field.TYPE_BYTES)
_Descriptor = Any  # each implementation of protobuf has its own class


async def parse(kind: type[Message], content: bytes) -> Message:
    try:
        if len(content) > MAX_PARTS * _SMALLEST_PART_BYTES:
            await asyncio.to_thread(_count_parts, kind.DESCRIPTOR, content, counted=0)  # it copies at each depth
        return kind.FromString(content)
    except DecodeError:
        raise InvalidRequestError("request", "is not a valid protobuf message of this method's type") from None


def _count_parts(kind: _Descriptor, content: bytes, counted: int) -> int:
    """Messages that are joined parse as one that has the parts of all. So each field takes one call, in C."""
    for field, parts in _outline(kind).FromString(content).ListFields():
        if (counted := counted + len(parts)) > MAX_PARTS:
            raise InvalidRequestError("request", f"holds more than {MAX_PARTS} messages and strings")
        if inner := kind.fields_by_number[field.number].message_type:
            counted = _count_parts(inner, b"".join(parts), counted)
    return counted


@cache
def _outline(kind: _Descriptor) -> type[Message]:
    """A message type that leaves the parts of that one as bytes."""
    file = FileDescriptorProto(name="outline.proto")
    file.message_type.add(name="Outline").field.extend(
        Field(name=field.name, number=field.number, type=Field.TYPE_BYTES, label=Field.LABEL_REPEATED)
        for field in kind.fields
        if field.type in _PART_TYPES
    )
    return GetMessages([file])["Outline"]
