"""The playground, in headless Chromium against a real server."""

import json
import math
import re
import shutil

import psutil
import pytest
from playwright.async_api import async_playwright, expect

from tests.support.servers import wait_until

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
GREEDY = {"max_tokens": 24, "temperature": 0}
MARKUP = "<img src=x><b>hi</b>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="the playground's tests need `chromium` on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture
async def page(tiny_server):
    """Fails the test if the page reaches beyond its origin or logs an error, other than for a refused request."""
    urls, errors = [], []

    def on_console(message):
        if message.type == "error" and not re.search("status of (400|503)", message.text):
            errors.append(message.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page = await browser.new_page(base_url=tiny_server.url)
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", on_console)
        page.on("pageerror", lambda error: errors.append(str(error)))
        await page.goto("/playground")
        await expect(page.locator("#status")).to_have_text("Ready")
        await set_sampling(page, GREEDY)
        yield page
        await browser.close()
    assert not errors
    assert all(url.startswith(f"{tiny_server.url}/") for url in urls)


async def set_sampling(page, settings):
    for name, value in settings.items():
        await page.locator(f"[name={name}]").fill(str(value))


async def send(page, prompt):
    """Returns the request's body, once the page has dealt with the reply."""
    await page.locator("#prompt").fill(prompt)
    async with page.expect_request("**/v1/**") as sent:
        await page.keyboard.press("Enter")
    await expect(page.locator("#send")).to_be_enabled()
    return (await sent.value).post_data_json


async def ask_api(page, path, **body):
    return (await (await page.request.post(path, data=body)).json())["choices"][0]


async def test_chat(page):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": MARKUP}]
    await page.get_by_label("System message").fill("be brief")
    await send(page, MARKUP)
    expected = await ask_api(page, "/v1/chat/completions", messages=messages, logprobs=True, **GREEDY)
    answer = expected["message"]["content"]
    assert await page.locator("#chat .text").all_text_contents() == [MARKUP, answer]
    await expect(page.locator("#chat img, #chat b")).to_have_count(0)
    await expect(page.locator(".figures")).to_contain_text(re.compile(r"\d+ ms to first token · [\d.]+ tokens/s"))

    tokens = page.locator(".token")
    assert "".join(await tokens.all_text_contents()) == answer
    assert len(set(await tokens.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)"))) > 1
    await page.locator(".answer").press("ArrowRight")
    probability = math.exp(expected["logprobs"]["content"][0]["logprob"])
    await expect(page.locator("#tip .chosen + dd").first).to_have_text(f"{probability:.1%}")
    await expect(page.locator("#tip dl").first.locator("dt")).to_have_count(5)

    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "and then"}]
    assert (await send(page, "and then"))["messages"] == messages
    await page.locator("#clear").click()
    assert (await send(page, "and then"))["messages"] == [messages[0], messages[-1]]


async def test_completion_with_every_control_after_a_refusal(page):
    await page.locator("#completion-tab").click()
    await set_sampling(page, {"top_p": 7})
    await send(page, MARKUP)
    await expect(page.get_by_role("alert")).to_contain_text(re.compile("top_p.*HTTP 400"))

    settings = {"temperature": 0.9, "top_p": 0.95, "top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1, "seed": 7}
    await set_sampling(page, settings)
    await page.get_by_label("Stop strings").fill("the end\n\\n\\n")
    settings = GREEDY | settings | {"stop": ["the end", "\n\n"], "prompt": MARKUP}
    assert settings.items() <= (await send(page, MARKUP)).items()
    expected = await ask_api(page, "/v1/completions", **settings)
    assert await page.locator("#completion .text").all_text_contents() == [MARKUP + expected["text"]]
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_text_that_is_out_of_step_with_its_tokens_and_an_error_in_mid_stream(page):
    steps = [
        ("<think>", {}),
        (" hm", {"reasoning_content": "hm"}),
        ("</think>", {}),
        ("bytes:\\xc3", {}),
        ("bytes:\\xa9", {"content": "é"}),
        (" the", {"content": " "}),
        (MARKUP, {"content": "the" + MARKUP}),
    ]
    entry = {"logprob": math.log(0.5), "top_logprobs": []}
    events = [
        {"choices": [{"delta": delta, "logprobs": {"content": [{"token": token, **entry}]}}]} for token, delta in steps
    ]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in [*events, {"error": {"message": MARKUP}}])
    await page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    await send(page, "hello")
    assert await page.locator(".thought .token").all_text_contents() == ["hm"]
    assert await page.locator(".text .token").all_text_contents() == ["é", " the", MARKUP]
    await expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    await page.locator(".text .token").first.hover()
    await expect(page.locator("#tip dd")).to_have_text(["50.0%", "50.0%"])
    earlier = {"role": "assistant", "content": "é the" + MARKUP, "reasoning_content": "hm"}
    assert (await send(page, "and then"))["messages"][1] == earlier


async def test_the_state_is_live_and_stop_cancels(page, tiny_server):
    def cancelled():
        return tiny_server.metric("phalanx_requests_ended_total", outcome="cancelled")

    await expect(page.locator("#shards")).to_have_text("2 of 2")
    await expect(page.locator("#held")).to_have_text("0")
    before, shard = cancelled(), psutil.Process(tiny_server.pid_of("shard 0"))
    shard.suspend()  # or the answer could end before the click
    try:
        await page.locator("#prompt").fill("hello")
        await page.locator("#send").click()
        await expect(page.locator("#queued, #running").filter(has_text=re.compile("[1-9]")).first).to_be_visible()
        await page.locator("#stop").click()
        wait_until(lambda: cancelled() == before + 1)
    finally:
        shard.resume()
    await expect(page.locator("#queued, #running")).to_have_text(["0", "0"])
    await expect(page.locator("#prompt")).to_have_value("hello")
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_a_server_that_loads_a_model_without_a_chat_template(page):
    info = await (await page.request.get("/info")).json()
    await page.route("**/info", lambda route: route.fulfill(status=503))
    await page.reload()
    await expect(page.locator("#status")).to_have_text("Loading")
    await page.route("**/info", lambda route: route.fulfill(json=info | {"has_chat_template": False}))
    await expect(page.locator("#status")).to_have_text("Ready")
    await expect(page.locator("#completion")).to_be_visible()
    await expect(page.locator("#chat-tab")).to_be_disabled()
