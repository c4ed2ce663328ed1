"""Anthropic's SDK, and the frameworks that speak its Messages API, on their default settings but for the address."""

import json
import os

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.checkpoints import SMOLLM2
from tests.support.images import file_of, picture
from tests.support.scripted import IMAGE, scripted_server

os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}

KEY, MODEL = "key", "scripted"
ASKED = {"role": "user", "content": "What is the weather in Zürich?"}
TOO_LONG = [{"role": "user", "content": "long " * 10_000}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Looks outside.", "input_schema": CITY}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Forecast(BaseModel):
    city: str
    celsius: int


EXPECTED = Forecast(city="Zürich", celsius=21)


def get_weather(city: str) -> str:
    """Looks outside."""
    return f"{len(city) + 15} degrees"


def answer(prompt):
    """Calls the tool, and then gives what it returned: through the client's tool for results, if it declares one."""

    def call(name, arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"

    if " degrees" not in prompt:
        return "<think>I should look.</think>" + call("get_weather", {"city": "Zürich"})
    forecast = {"city": "Zürich", "celsius": int(prompt.rpartition(" degrees")[0].split()[-1])}
    for name in ("final_result", "Forecast", "json_tool_call"):
        if f'"name": "{name}"' in prompt:
            return "<think>Now I know.</think>" + call(name, forecast)
    return "<think>Now I know.</think>" + json.dumps(forecast, ensure_ascii=False)


@pytest.fixture(scope="module")
def scripted():
    with scripted_server(answer, api_key=[KEY], max_total_tokens=16384) as server:
        yield server


def strict_client(server):
    options = {"base_url": server.url, "api_key": KEY, "max_retries": 0}
    return anthropic.Anthropic(**options, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(scripted):
    with strict_client(scripted) as client:
        yield client


def create(client, stream, **fields):
    if not stream:
        return client.messages.parse(model=MODEL, max_tokens=20_000, **fields)
    with client.messages.stream(model=MODEL, max_tokens=20_000, **fields) as events:
        return events.get_final_message()


@both_ways
def test_a_tool_loop_with_a_typed_result(client, scripted, stream):
    fields = {"tools": [WEATHER], "output_format": Forecast, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = create(client, stream, messages=[ASKED], **fields)
    thought, use = first.content
    assert (first.stop_reason, thought.thinking, use.name) == ("tool_use", "I should look.", "get_weather")
    result = {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
    for content in (first.content, [block.model_dump() for block in first.content]):
        history = [ASKED, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
        second = create(client, stream, messages=history, **fields)
        assert (second.stop_reason, second.parsed_output) == ("end_turn", EXPECTED)
        assert "I should look." in scripted.prompts[-1] and second.usage.cache_read_input_tokens > 0


@both_ways
def test_the_sdks_tool_runner(client, stream):
    tools = [anthropic.beta_tool(get_weather)]
    runner = client.beta.messages.tool_runner(
        model=MODEL, max_tokens=1024, messages=[ASKED], tools=tools, output_format=Forecast, stream=stream
    )
    assert runner.until_done().parsed_output == EXPECTED


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_replies_and_events_are_exactly_the_sdks_types(client, display):
    fields = {"model": MODEL, "messages": [ASKED], "tools": [WEATHER]}
    fields["thinking"] = {"type": "adaptive", "display": display}
    whole = client.messages.create(max_tokens=1024, **fields)
    assert Message.model_validate_json(whole.to_json(), strict=True, extra="forbid").id == f"msg_{whole._request_id}"
    events = list(client.messages.create(max_tokens=1024, stream=True, **fields))
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_json(event.to_json(), strict=True, extra="forbid")
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    with client.messages.stream(max_tokens=1024, **fields) as stream:
        streamed = stream.get_final_message()
    assert [block.model_dump(exclude={"id"}) for block in streamed.content] == [
        block.model_dump(exclude={"id"}) for block in whole.content
    ]
    count = client.messages.count_tokens(**fields).input_tokens
    assert count == streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens


def test_errors_are_the_sdks_exceptions(client):
    fields = {"model": MODEL, "max_tokens": 8, "messages": [ASKED]}
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**fields)
    with pytest.raises(anthropic.NotFoundError, match="this server has scripted"):
        client.messages.create(**fields | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 16383 maximum") as caught:
        client.messages.create(**fields | {"messages": TOO_LONG})
    assert caught.value.request_id


def test_a_real_model_continues_a_prefill_and_fills_a_forced_call(server):
    fields = {"model": SMOLLM2, "max_tokens": 100, "extra_body": {"temperature": 0}}
    with strict_client(server) as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        messages.append({"role": "assistant", "content": "The capital of France is"})
        continued = client.messages.create(messages=messages, stop_sequences=["."], **fields)
        forced = {"type": "tool", "name": "get_weather"}
        called = client.messages.create(messages=[ASKED], tools=[WEATHER], tool_choice=forced, **fields)
    assert (continued.content[0].text, continued.stop_sequence) == (" Paris", ".")
    assert (called.stop_reason, list(called.content[0].input)) == ("tool_use", ["city"])


@both_ways
async def test_pydantic_ai(scripted, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=scripted.url, api_key=KEY))
    agent = Agent(model, tools=[get_weather], output_type=Forecast, instructions="Be brief.")
    if stream:
        async with agent.run_stream(ASKED["content"]) as run:
            assert await run.get_output() == EXPECTED
    else:
        assert (await agent.run(ASKED["content"])).output == EXPECTED
    assert "I should look." in scripted.prompts[-1]


@both_ways
def test_langchain(scripted, stream):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_core.exceptions import ContextOverflowError

    model = ChatAnthropic(model=MODEL, base_url=scripted.url, api_key=KEY, streaming=stream)
    state = create_agent(model, [get_weather], response_format=Forecast).invoke({"messages": [ASKED]})
    assert state["structured_response"] == EXPECTED and "I should look." in scripted.prompts[-1]
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)


@both_ways
def test_litellm(scripted, stream):
    import litellm

    def complete(messages, **fields):
        address = {"model": f"anthropic/{MODEL}", "api_base": scripted.url, "api_key": KEY}
        reply = litellm.completion(messages=messages, stream=stream, **address, **fields)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
    first = complete([ASKED], tools=tools)
    [call] = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
    second = complete([ASKED, first, result], tools=tools, response_format=Forecast)
    assert (first.reasoning_content, Forecast.model_validate_json(second.content)) == ("I should look.", EXPECTED)
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(TOO_LONG)


@both_ways
def test_an_image_from_a_file_and_in_a_tools_result(stream, tmp_path):
    (path := tmp_path / "a.png").write_bytes(file_of(picture(90, 60)))
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": path}}
    messages = [
        {"role": "user", "content": [image, {"type": "text", "text": "And now?"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [image]}]},
    ]
    with (
        scripted_server(lambda prompt: str(prompt.count(IMAGE)), takes_images=True) as server,
        strict_client(server) as client,
    ):
        reply = create(client, stream, messages=messages)
        assert reply.content[0].text == "12"
        assert client.messages.count_tokens(model=MODEL, messages=messages).input_tokens == reply.usage.input_tokens
