"""Each kind of output item while it is written: its fields, and its stream events without the `response.` prefix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from pydantic_core import from_json, to_json

from phalanx_router.api.common.http import Json
from phalanx_router.api.common.large_json import LongList
from phalanx_router.api.responses.custom_tools import InputDecoder
from phalanx_router.api.responses.items import pack_reasoning
from phalanx_router.api.responses.tools import CalledTool

_Events = Iterator[tuple[str, Json]]


class OutputItem(ABC):
    id_prefix: ClassVar[str]
    id: str

    def __init__(self) -> None:
        self._texts: list[str] = []

    @property
    def _text(self) -> str:
        return "".join(self._texts)

    def opened(self) -> Json:
        return {"id": self.id, **self._fields(is_open=True), "status": "in_progress"}

    def closed(self, status: str) -> Json:
        return {"id": self.id, **self._fields(is_open=False), "status": status}

    def opening_events(self) -> _Events:
        yield from ()

    @abstractmethod
    def push(self, text: str, logprobs: list[Json]) -> _Events: ...

    @abstractmethod
    def closing_events(self, is_whole: bool) -> _Events: ...

    @abstractmethod
    def _fields(self, is_open: bool) -> Json: ...


class MessageOutput(OutputItem):
    id_prefix = "msg"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs: list[bytes] = []  # as JSON, which is far smaller than the objects

    def opening_events(self) -> _Events:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def push(self, text: str, logprobs: list[Json]) -> _Events:
        self._texts.append(text)
        self._logprobs += map(to_json, logprobs)
        yield "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def closing_events(self, is_whole: bool) -> _Events:
        yield "output_text.done", {"content_index": 0, "text": self._text, "logprobs": self._all_logprobs()}
        yield "content_part.done", {"content_index": 0, "part": self._part()}

    def _fields(self, is_open: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": [] if is_open else [self._part()]}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": self._all_logprobs()}

    def _all_logprobs(self) -> LongList | list[Json]:
        return LongList(lambda: map(from_json, self._logprobs)) if self._logprobs else []


class ReasoningOutput(OutputItem):
    id_prefix = "rs"

    def __init__(self, is_packed: bool) -> None:
        super().__init__()
        self._is_packed = is_packed

    def opening_events(self) -> _Events:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def push(self, text: str, logprobs: list[Json]) -> _Events:
        self._texts.append(text)
        yield "reasoning_text.delta", {"content_index": 0, "delta": text}

    def closing_events(self, is_whole: bool) -> _Events:
        yield "reasoning_text.done", {"content_index": 0, "text": self._text}
        yield "content_part.done", {"content_index": 0, "part": self._part()}

    def _fields(self, is_open: bool) -> Json:
        packed = {"encrypted_content": pack_reasoning(self._text)} if self._is_packed and not is_open else {}
        return {"type": "reasoning", "summary": [], "content": [] if is_open else [self._part()], **packed}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}


class _CallOutput(OutputItem):
    def __init__(self, call_id: str, tool: CalledTool) -> None:
        super().__init__()
        self._call = {"call_id": call_id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})


class FunctionCallOutput(_CallOutput):
    id_prefix = "fc"

    def push(self, text: str, logprobs: list[Json]) -> _Events:
        self._texts.append(text)
        yield "function_call_arguments.delta", {"delta": text}

    def closing_events(self, is_whole: bool) -> _Events:
        yield "function_call_arguments.done", {"name": self._call["name"], "arguments": self._text}

    def _fields(self, is_open: bool) -> Json:
        return {"type": "function_call", **self._call, "arguments": self._text}


class CustomCallOutput(_CallOutput):
    id_prefix = "ctc"

    def __init__(self, call_id: str, tool: CalledTool) -> None:
        super().__init__(call_id, tool)
        self._decoder = InputDecoder()

    def push(self, text: str, logprobs: list[Json]) -> _Events:
        return self._add(self._decoder.push(text))

    def closing_events(self, is_whole: bool) -> _Events:
        yield from self._add(self._decoder.finish(is_whole))
        yield "custom_tool_call_input.done", {"input": self._text}

    def _add(self, text: str) -> _Events:
        if text:
            self._texts.append(text)
            yield "custom_tool_call_input.delta", {"delta": text}

    def _fields(self, is_open: bool) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._text}
