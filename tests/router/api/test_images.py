"""Every API's way to give an image, over a scripted model."""

import base64
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner

from phalanx import Client, PhalanxError
from phalanx_launcher.commands.terminal import chat, generate
from tests.support.images import data_url, file_of, picture, user
from tests.support.scripted import IMAGE, scripted_server

FILE, LARGE = file_of(picture(90, 60)), file_of(picture(1024, 120))
URL, SHOWN = data_url(FILE), IMAGE * 6
PROMPT = f"<|im_start|>user\nSee{SHOWN}this<|im_end|>\n<|im_start|>assistant\n"
ASKED = user("See", FILE, "this")
INPUT_IMAGE = {"type": "input_image", "image_url": URL}
INPUT = [
    {"role": "user", "content": [{"type": "input_text", "text": "See"}, INPUT_IMAGE, {"type": "text", "text": "this"}]}
]
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}


def blocks(source, **more):
    image = {"type": "image", "source": source, **more}
    return [{"role": "user", "content": [{"type": "text", "text": "See"}, image, {"type": "text", "text": "this"}]}]


@pytest.fixture(scope="module")
def api():
    with (
        scripted_server(lambda _: "Red.", takes_images=True, max_images=3, response_store_bytes=200_000) as server,
        httpx.Client(base_url=server.url) as http,
        Client(server.address) as client,
    ):

        def post(path, **body):
            reply = http.post(path, json=body)
            assert reply.status_code == 200, reply.text
            return reply.json()

        yield SimpleNamespace(http=http, post=post, client=client, prompts=server.prompts, address=server.address)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [ASKED]}),
        ("/invocations", {"messages": [ASKED]}),
        ("/predictions/scripted", {"messages": [ASKED]}),
        ("/vertex", {"instances": [{"messages": [ASKED]}]}),
        ("/v1/responses", {"input": INPUT}),
        ("/v1/messages", {"messages": blocks(SOURCE, transformations={}), "max_tokens": 9}),
        ("/v1/messages", {"messages": blocks({"type": "url", "url": URL}), "max_tokens": 9}),
    ],
)
def test_every_route_makes_the_same_prompt(api, path, body):
    api.prompts.clear()
    api.post(path, **body)
    assert api.prompts == [PROMPT]


def test_counts_include_an_images_tokens(api):
    assert api.post("/chat_tokenize", messages=[ASKED])["templated_text"] == PROMPT
    assert {
        api.post("/tokenize", messages=[ASKED])["count"],
        api.post("/v1/responses/input_tokens", input=INPUT)["input_tokens"],
        api.post("/v1/messages/count_tokens", messages=blocks(SOURCE))["input_tokens"],
        api.post("/v1/chat/completions", messages=[ASKED])["usage"]["prompt_tokens"],
        len(api.client.tokenize([ASKED])),
    } == {len("user\nSeethis\nassistant\n") + 3 + 6}
    assert api.http.get("/info").json()["max_images"] == api.client.info().max_images == 3


@pytest.mark.parametrize(("detail", "tokens"), [("low", 17 * 2), ("original", 34 * 4), (None, 34 * 4)])
def test_only_low_detail_shrinks(api, detail, tokens):
    url = data_url(LARGE)
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, "detail": detail}}]}]
    api.post("/v1/chat/completions", messages=messages)
    api.post("/v1/responses", input=[{"role": "user", "content": [INPUT_IMAGE | {"image_url": url, "detail": detail}]}])
    api.client.generate(messages)
    assert [prompt.count(IMAGE) for prompt in api.prompts[-3:]] == [tokens] * 3


def test_a_tool_prompt_keeps_the_image(api):
    api.post("/v1/chat/completions", messages=[ASKED], tools=[{"function": {"name": "f"}}], tool_prompt="Call.")
    assert f"See{SHOWN}this\n---\nCall." in api.prompts[-1]


def test_a_tools_result_may_be_an_image(api):
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    api.post("/v1/responses", input=[call, {"type": "function_call_output", "call_id": "c", "output": [INPUT_IMAGE]}])
    assert f"<tool_response>\n{SHOWN}\n</tool_response>" in api.prompts[-1]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": blocks(SOURCE)[0]["content"], "is_error": True}
    api.post("/v1/messages", messages=[use, {"role": "user", "content": [result]}], max_tokens=9)
    assert f"<tool_response>\nError:\nSee{SHOWN}this\n</tool_response>" in api.prompts[-1]


def test_a_stored_response_keeps_its_images_within_the_bounds(api):
    first = api.post("/v1/responses", input=INPUT, continue_final_message=True)["id"]
    second = api.post("/v1/responses", input=INPUT * 2, previous_response_id=first)["id"]
    assert api.prompts[-1].count(SHOWN) == 3 and f"See{SHOWN}thisRed." in api.prompts[-1]
    listed = api.http.get(f"/v1/responses/{first}/input_items").json()["data"]
    assert listed[0]["content"][1] == INPUT_IMAGE | {"detail": "auto"}

    fourth = {"input": INPUT, "previous_response_id": second}
    assert "`input` may have 3 images" in api.http.post("/v1/responses", json=fourth).text
    api.post("/v1/responses", **fourth, truncation="auto")
    assert api.prompts[-1].count(SHOWN) == 3

    heavy = INPUT_IMAGE | {"image_url": data_url(FILE + bytes(160_000))}
    assert api.post("/v1/responses", input=[{"role": "user", "content": [heavy]}])["store"] is False


@pytest.mark.parametrize(
    ("path", "part", "words"),
    [
        ("chat/completions", {"type": "input_audio"}, "only text and images"),
        ("chat/completions", {"type": "file", "file": {"file_id": "f"}}, "only text and images"),
        ("chat/completions", {"type": "image_url", "text": "a"}, "needs `image_url`"),
        ("chat/completions", {"type": "image_url", "image_url": {"url": URL, "detail": "tiny"}}, "detail"),
        ("responses", {"type": "input_file"}, "only text and images"),
        ("responses", {"type": "input_image", "file_id": "f"}, "give `image_url` in place of `file_id`"),
        ("responses", {"type": "input_image", "image_url": "a.png"}, "`input` has an image (number 1)"),
        ("messages", {"type": "image", "source": {"type": "file", "file_id": "f"}}, "'base64', 'url'"),
        ("messages", {"type": "image", "source": SOURCE | {"data": "?"}}, "not valid base64"),
        ("messages", {"type": "image", "source": SOURCE, "transformations": {"oversized_image": "error"}}, "downsize"),
    ],
)
def test_what_is_refused_says_why(api, path, part, words):
    messages = [{"role": "user", "content": [part]}]
    body = {"input": messages} if path == "responses" else {"messages": messages, "max_tokens": 9}
    reply = api.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_the_client_takes_bytes_paths_and_openais_parts(api, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for image in (FILE, path, ASKED["content"][1], {"type": "image_url", "image_url": URL}):
        api.prompts.clear()
        api.client.generate([{"role": "user", "content": ["See", image, {"type": "text", "text": "this"}]}])
        assert api.prompts == [PROMPT]
    with pytest.raises(ValueError, match="a part of `content`"):
        api.client.generate([{"role": "user", "content": [{"type": "input_audio"}]}])
    for fields, field in [({"parts": [{"image": {}}]}, "0.parts.0"), ({"parts": [{"text": "a"}], "content": "b"}, "0")]:
        with pytest.raises(PhalanxError, match=f"INVALID_ARGUMENT: `messages.{field}` "):
            api.client.generate([{"role": "user", **fields}])


def test_the_commands_add_images_to_the_next_message(api, tmp_path):
    def run(command, *arguments, typed=None):
        return CliRunner().invoke(command, [*map(str, arguments), "--address", api.address], input=typed)

    (path := tmp_path / "a b.png").write_bytes(FILE)
    (bad := tmp_path / "bad.png").write_text("words")
    typed = f"one\n/image {bad}\nlost\n/image {tmp_path}/none\n/image\n/image '{path}'\ntwo\nthree\n"
    result = run(chat, "--image", path, typed=typed)
    assert result.stdout == "Red.\n" * 3 and result.stderr.count("Error: ") == 3
    assert all(f"user\n{text}<" in api.prompts[-1] for text in (f"{SHOWN}one", f"{SHOWN}two", "three"))
    run(chat, "--image", path, typed="/clear\none\n")
    assert IMAGE not in api.prompts[-1]
    assert run(generate, "one", "--image", path).stdout == "Red.\n" and f"{SHOWN}one" in api.prompts[-1]
    assert run(generate, "one", "--image", path, "--raw").exit_code == 2
