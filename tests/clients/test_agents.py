"""Agent libraries, on default settings but for the address, run a tool loop that ends in a typed result.

The model is a script that takes each step's arguments from the last step's result, so a loop gets the right answer only
if its whole history reaches the prompt.
"""

import os

# Each of these would otherwise report to, or fetch from, its maker's servers.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="true",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    LANGSMITH_TRACING="false",
    LITELLM_OFFLINE_MODE="true",
    LITELLM_MODE="PRODUCTION",  # or it reads addresses and keys from a .env file
)

import json
import re
import socket

import agents
import anthropic
import langchain.agents
import litellm
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.support.scripted import scripted_server

MODEL = "scripted"
QUESTION = "How warm is it where Zoë lives?"
ASKING = [{"role": "user", "content": QUESTION}]
FIRST_THOUGHT = "I need her city first."

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about LiteLLM's own types
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Report(pydantic.BaseModel):
    """The weather where somebody lives."""

    city: str
    celsius: int


EXPECTED = Report(city="Zürich", celsius=21)


def find_city(person: str) -> str:
    """Look up where a person lives."""
    return "city=" + {"Zoë": "Zürich"}[person]


def measure(city: str, hours_ahead: int) -> str:
    """Look up the temperature in a city."""
    return f"celsius={ {'Zürich': 19}[city] + hours_ahead }"


FUNCTIONS = {function.__name__: function for function in (find_city, measure)}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def answer(prompt):
    """Some libraries take the typed result as text, and others as a call of a tool that they add."""
    known = dict(re.findall(r"<tool_response>\s*(\w+)=(\w+)", prompt))
    if "city" not in known:
        return f"<think>\n{FIRST_THOUGHT}\n</think>\n\n" + call("find_city", person="Zoë")
    if "celsius" not in known:
        return "<think>\nNow the weather.\n</think>\n\n" + call("measure", city=known["city"], hours_ahead=2)
    report = {"city": known["city"], "celsius": int(known["celsius"])}
    result_tool = re.search(r'"name": "(final_result|Report|json_tool_call)"', prompt)
    said = call(result_tool[1], **report) if result_tool else json.dumps(report, ensure_ascii=False)
    return f"<think>\nThat is all.\n</think>\n\n{said}"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A library that ignored its address would otherwise send the conversation to its maker."""
    elsewhere, look_up = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            elsewhere.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not elsewhere


def addressed(server, patch):
    """Every library here finds its server through these."""
    patch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    patch.setenv("HOSTED_VLLM_API_BASE", f"{server.url}/v1")
    patch.setenv("ANTHROPIC_BASE_URL", server.url)
    for name in ("OPENAI_API_BASE", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"):  # which some would prefer
        patch.delenv(name, raising=False)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        patch.setenv(name, "unused")
    return server


@pytest.fixture(scope="module")
def scripted():
    with scripted_server(answer) as server:
        yield server


@pytest.fixture
def prompts(scripted, monkeypatch):
    """Those of this test. It fails unless there were three, so a library's retry cannot hide a fault."""
    before = len(addressed(scripted, monkeypatch).prompts)
    yield lambda: scripted.prompts[before:]
    assert len(scripted.prompts) - before == 3


def schema_of(function):
    fields = {name: (kind, ...) for name, kind in function.__annotations__.items() if name != "return"}
    return pydantic.create_model(function.__name__, __doc__=function.__doc__, **fields)


CHAT_TOOLS = [openai.pydantic_function_tool(schema_of(function)) for function in FUNCTIONS.values()]


def result_of(name, arguments):
    return FUNCTIONS[name](**json.loads(arguments))


def chat_loop(ask):
    """`ask` turns the messages so far into the assistant's, which goes back as the library made it."""
    messages = list(ASKING)
    while (message := ask(messages)).tool_calls:
        messages.append(message)
        for each in message.tool_calls:
            result = result_of(each.function.name, each.function.arguments)
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
        assert len(messages) <= 5
    return message


@streamed_and_not
def test_the_openai_sdk_on_chat_completions(prompts, stream):
    def ask(messages):
        request = {"model": MODEL, "messages": messages, "tools": CHAT_TOOLS, "response_format": Report}
        if not stream:
            return client.chat.completions.parse(**request).choices[0].message
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message

    with openai.OpenAI() as client:
        message = chat_loop(ask)
    assert (message.parsed, message.reasoning_content, message.reasoning) == (EXPECTED, "That is all.", "That is all.")
    assert prompts()[-1].count(FIRST_THOUGHT) == 1


@streamed_and_not
def test_the_openai_sdk_on_responses(prompts, stream):
    def ask(items):
        request = {"model": MODEL, "input": items, "tools": CHAT_TOOLS, "text_format": Report}
        if not stream:
            return client.responses.parse(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    items = list(ASKING)
    with openai.OpenAI() as client:
        for _ in FUNCTIONS:
            items += (output := ask(items).output)
            [made] = [item for item in output if item.type == "function_call"]
            result = result_of(made.name, made.arguments)
            items.append({"type": "function_call_output", "call_id": made.call_id, "output": result})
        assert ask(items).output_parsed == EXPECTED
    assert prompts()[-1].count(FIRST_THOUGHT) == 1


@streamed_and_not
def test_the_anthropic_sdk(prompts, stream):
    with anthropic.Anthropic() as client:
        tools = [anthropic.beta_tool(function) for function in FUNCTIONS.values()]
        runner = client.beta.messages.tool_runner(
            model=MODEL, max_tokens=1024, messages=ASKING, tools=tools, output_format=Report, stream=stream
        )
        assert runner.until_done().parsed_output == EXPECTED
    assert prompts()[-1].count(FIRST_THOUGHT) == 1


@streamed_and_not
@pytest.mark.parametrize("api", ["responses", "chat"])
@pytest.mark.asyncio(loop_scope="module")  # its default client keeps its connections for the whole process
async def test_openai_agents(prompts, api, stream):
    async with openai.AsyncOpenAI() as client:
        model = MODEL if api == "responses" else agents.OpenAIChatCompletionsModel(MODEL, client)
        tools = [agents.function_tool(function) for function in FUNCTIONS.values()]
        agent = agents.Agent("Forecaster", instructions="Use the tools.", model=model, tools=tools, output_type=Report)
        if stream:
            result = agents.Runner.run_streamed(agent, QUESTION)
            events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert Report.model_validate_json(text) == EXPECTED
        else:
            result = await agents.Runner.run(agent, QUESTION)
    assert result.final_output == EXPECTED
    assert [item.type for item in result.new_items].count("reasoning_item") == 3


@streamed_and_not
@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
async def test_pydantic_ai(prompts, provider, stream):
    async with pydantic_ai.Agent(f"{provider}:{MODEL}", tools=list(FUNCTIONS.values()), output_type=Report) as agent:
        if stream:
            async with agent.run_stream(QUESTION) as result:
                output = await result.get_output()
        else:
            output = (result := await agent.run(QUESTION)).output
    assert output == EXPECTED
    assert sum(part.part_kind == "thinking" for message in result.all_messages() for part in message.parts) == 3
    assert prompts()[-1].count(FIRST_THOUGHT) == 1


LANGCHAIN_MODELS = {
    "chat": lambda: ChatOpenAI(model=MODEL),
    "responses": lambda: ChatOpenAI(model=MODEL, use_responses_api=True),
    "messages": lambda: ChatAnthropic(model=MODEL),
}


@streamed_and_not
@pytest.mark.parametrize("api", LANGCHAIN_MODELS)
def test_langchain(prompts, api, stream):
    agent = langchain.agents.create_agent(LANGCHAIN_MODELS[api](), list(FUNCTIONS.values()), response_format=Report)
    if stream:
        events = list(agent.stream({"messages": ASKING}, stream_mode=["messages", "values"]))
        assert sum(mode == "messages" for mode, _ in events) > 20  # so the model's tokens were streamed
        state = [value for mode, value in events if mode == "values"][-1]
    else:
        state = agent.invoke({"messages": ASKING})
    assert state["structured_response"] == EXPECTED


LITELLM_PROVIDERS = ["openai", "hosted_vllm", "openai/responses", "anthropic"]


@streamed_and_not
@pytest.mark.parametrize("provider", LITELLM_PROVIDERS)
def test_litellm(prompts, provider, stream):
    def ask(messages):
        # For Anthropic's API it turns a format into a forced call, which would leave no room for the tools.
        form = None if provider == "anthropic" and len(messages) < 5 else Report
        reply = litellm.completion(
            f"{provider}/{MODEL}", messages, tools=CHAT_TOOLS, response_format=form, stream=stream
        )
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    message = chat_loop(ask)
    assert Report.model_validate_json(message.content) == EXPECTED
    # From the Responses API it shows only a summary, but it sends the reasoning itself back.
    assert provider == "openai/responses" or message.reasoning_content == "That is all."
    assert prompts()[-1].count(FIRST_THOUGHT) == 1


@pytest.fixture(scope="module")
def cramped():
    with scripted_server(answer, max_total_tokens=512) as server:
        yield server


def overflows(apis, clamping):
    """The APIs that lower a limit on new tokens to the room that is left refuse only a prompt."""
    cases = [(api, 600, 16) for api in apis] + [(api, 300, 300) for api in apis if api not in clamping]
    return pytest.mark.parametrize(("api", "length", "max_tokens"), cases)


@streamed_and_not
@overflows(LITELLM_PROVIDERS, clamping=["openai/responses", "anthropic"])
def test_litellm_knows_an_overflow(cramped, monkeypatch, api, stream, length, max_tokens):
    addressed(cramped, monkeypatch)
    messages = [{"role": "user", "content": "z" * length}]
    with pytest.raises(litellm.ContextWindowExceededError):
        list(litellm.completion(f"{api}/{MODEL}", messages, max_tokens=max_tokens, stream=stream))


@streamed_and_not
@overflows(LANGCHAIN_MODELS, clamping=["responses", "messages"])
def test_langchain_knows_an_overflow(cramped, monkeypatch, api, stream, length, max_tokens):
    addressed(cramped, monkeypatch)
    model = LANGCHAIN_MODELS[api]()
    with pytest.raises(ContextOverflowError):
        list((model.stream if stream else model.invoke)("z" * length, max_tokens=max_tokens))
