"""The playground, in one headless Chromium: against a real server, and against a router with fake shards."""

import json
import math
import re
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from phalanx.internal.protocol import PROBE_ADMISSION
from tests.support.checkpoints import write_tokenizer
from tests.support.fake_shard import eventually, fake_router, total
from tests.support.images import data_url, file_of, picture
from tests.support.scripted import write_image_tokenizer

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
GREEDY = {"max_tokens": 24, "temperature": 0}
MARKUP = "<img src=x><b>hi</b>"

pytestmark = [
    pytest.mark.skipif(CHROMIUM is None, reason="the playground's tests need `chromium` on the PATH"),
    pytest.mark.asyncio(loop_scope="module"),  # the browser's
]
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        await browser.close()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@asynccontextmanager
async def visiting(browser, url, status="Ready"):
    """Fails the test if the page reaches beyond its origin or logs an error, other than for a failed API request."""
    url, urls, errors = str(url).rstrip("/"), [], []

    def on_console(message):
        is_api = re.search("/(v1/.*|info|health|metrics)$", message.location["url"])
        if message.type == "error" and not (is_api and message.text.startswith("Failed to load resource")):
            errors.append(message.text)

    async with await browser.new_page(base_url=url) as page:
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", on_console)
        page.on("pageerror", lambda error: errors.append(str(error)))
        await page.goto("/")
        await expect(page.locator("#status")).to_have_text(status)
        await set_sampling(page, GREEDY)
        yield page
    assert not errors
    assert all(each.startswith(f"{url}/") for each in urls)


@pytest_asyncio.fixture(loop_scope="module")
async def real_page(browser, tiny_server):
    async with visiting(browser, tiny_server.url) as page:
        yield page


@pytest_asyncio.fixture(loop_scope="module")
async def router(model):
    async with fake_router(model) as router:
        yield router


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, router):
    async with visiting(browser, router.http.base_url) as page:
        yield page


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


async def send_and_hold(page, router, prompt, after_steps=0):
    """Returns while the shard is held. With `after_steps`, part of the answer is on the page."""
    router.shard.last_step = held = len(router.shard.steps) + after_steps + 1
    await page.locator("#prompt").fill(prompt)
    await page.locator("#send").click()
    await eventually(lambda: any(step.admissions != [PROBE_ADMISSION] for step in router.shard.steps[held - 1 :]))
    if after_steps:
        await expect(page.locator(".log:visible .figures").last).to_contain_text("to first token")


def last_admission(router):
    """The page's health checks bring test prefills in between."""
    return [each for step in router.shard.steps for each in step.admitted if each.id != PROBE_ADMISSION][-1]


async def use_key(page, key):
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


async def placeholders(page):
    return dict(await page.locator("#sampling input").evaluate_all("all => all.map(it => [it.name, it.placeholder])"))


async def test_chat(real_page):
    page = real_page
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


async def test_completion_with_every_control_after_a_refusal(real_page):
    page = real_page
    await page.locator("#completion-tab").click()
    await set_sampling(page, {"top_p": 7})
    await send(page, MARKUP)
    await expect(page.get_by_role("alert")).to_contain_text(re.compile("top_p.*HTTP 400"))

    settings = {"temperature": 0.9, "top_p": 0.95, "top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1, "seed": 7}
    settings["typical_p"] = 0.9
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


async def test_the_state_is_live_and_stop_cancels_and_hands_the_message_back(page, router):
    await expect(page.locator("#shards")).to_have_text("2 of 2")
    await expect(page.locator("#held")).to_have_text("0")
    ended = total("phalanx_requests_ended_total")
    await send_and_hold(page, router, "hello")
    await expect(page.locator("#queued, #running").filter(has_text=re.compile("[1-9]")).first).to_be_visible()
    await page.locator("#prompt").fill("hello again")
    await page.locator("#stop").click()
    await eventually(lambda: total("phalanx_requests_ended_total") == ended + 1)  # while the shard is still held
    router.shard.gate.set()
    await expect(page.locator("#queued, #running")).to_have_text(["0", "0"])
    await expect(page.locator("#prompt")).to_have_value("hello\nhello again")
    await expect(page.locator("article")).to_have_count(0)
    await expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.models
@pytest.mark.parametrize(
    ("tab", "typed", "kept"),
    [("chat", "next", "first\nnext"), ("completion", "next", "first\nnext"), ("completion", "first on", "first on")],
)
async def test_a_failure_before_the_first_token_loses_nothing(page, router, tab, typed, kept):
    await page.locator(f"#{tab}-tab").click()
    await send_and_hold(page, router, "first")
    await page.locator("#prompt").fill(typed)
    router.shard.poison = router.shards[1].poison = last_admission(router).token_ids[0]
    router.shard.gate.set()
    await expect(page.get_by_role("alert")).to_be_visible()
    await expect(page.locator("#prompt")).to_have_value(kept)


@pytest.mark.models
async def test_a_reload_keeps_conversations_settings_and_the_draft(page, router):
    router.say(MARKUP)
    await page.get_by_label("System message").fill("be brief")
    await page.get_by_label("Stop strings").fill("the end")
    await set_sampling(page, {"max_tokens": "", "top_k": 3})
    first = await send(page, MARKUP)
    await page.locator("#completion-tab").click()
    await send(page, "once")
    await page.locator("#prompt").fill("a draft")
    shown = await page.locator("main").inner_html()
    await page.reload()
    await expect(page.locator("#prompt")).to_have_value("a draft")
    assert await page.locator("main").inner_html() == shown  # with the shading, and the same tab
    await expect(page.locator("main img")).to_have_count(0)
    await page.locator("#chat-tab").click()
    later = [{"role": "assistant", "content": MARKUP}, {"role": "user", "content": "and then"}]
    assert await send(page, "and then") == first | {"messages": first["messages"] + later}


@pytest.mark.models
async def test_a_reload_during_an_answer(page, router):
    await send_and_hold(page, router, "unanswered")
    await page.locator("#prompt").fill("more")
    await page.reload()
    await expect(page.locator("#prompt")).to_have_value("unanswered\nmore")
    router.shard.gate.set()
    await expect(page.locator("#status")).to_have_text("Ready")
    router.say("the " * 20)
    await send_and_hold(page, router, "half answered", after_steps=8)
    begun = await page.locator(".answer .text").text_content()
    await page.reload()
    await expect(page.locator(".figures")).to_contain_text(re.compile("interrupted|failed"))
    question, answer = await page.locator(".text").all_text_contents()
    assert question == "half answered" and begun and answer.startswith(begun)
    await expect(page.locator("#prompt")).to_have_value("")


@pytest.mark.models
async def test_a_full_storage_gives_up_probabilities_first_and_then_says_so(page):
    leave_room = """room => {
        sessionStorage.clear();
        let filler = "";
        for (let more = 1 << 23; more; more >>= 1) {
            try { sessionStorage.setItem("filler", filler + "x".repeat(more)); filler += "x".repeat(more); } catch {}
        }
        sessionStorage.setItem("filler", filler.slice(room));
    }"""
    await send(page, "hello")
    texts = await page.locator(".text").all_text_contents()
    await page.evaluate(leave_room, 1500)
    await page.reload()
    assert await page.locator(".text").all_text_contents() == texts
    await expect(page.locator(".token")).to_have_count(0)
    await page.locator("#prompt").fill("long " * 1000)
    await expect(page.locator("#unsaved")).to_be_visible()


@pytest.mark.models
async def test_the_page_asks_for_the_key_and_again_when_it_has_changed(browser, model):
    async with AsyncExitStack() as visit:
        async with fake_router(model, api_key=["first"]) as router:
            page = await visit.enter_async_context(visiting(browser, router.http.base_url, "Needs a key"))
            message, status, challenges = page.locator("#key-message"), page.locator("#status"), set()
            page.on("response", lambda reply: challenges.add(reply.headers.get("www-authenticate")))
            await expect(message).to_have_text("This server needs an API key.")
            assert "fake" not in await page.content()
            for wrong in ("clé 🔑", "wrong"):
                await use_key(page, wrong)
                await expect(message).to_contain_text("refused")
            await use_key(page, " first ")
            await expect(status).to_have_text("Ready")
            await page.reload()
            await expect(page.locator("#shards")).to_have_text("2 of 2")
            await expect(message).to_be_hidden()
            await page.locator("#prompt").fill("hello")
        async with fake_router(model, api_key=["second"], port=router.ports["port"]) as router:
            await expect(status).to_have_text("Needs a key")
            await expect(message).to_contain_text("refused")
            await expect(page.locator("#prompt")).to_be_focused()
            await page.keyboard.press("Enter")
            await expect(page.locator("#error")).to_contain_text("HTTP 401")
            await use_key(page, "second")
            await expect(status).to_have_text("Ready")
            await expect(page.get_by_role("alert")).to_be_hidden()
            await page.locator("#send").click()
            await expect(page.locator(".figures")).to_contain_text("24 tokens")
    assert challenges == {None, "Bearer"}  # Basic would bring up the browser's sign-in box


@pytest.mark.models
async def test_an_error_clears_and_the_defaults_follow_when_the_server_returns(browser, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "typical_p": 0.8}
    config["repetition_penalty"] = 1.05
    (other / "generation_config.json").write_text(json.dumps(config | {"do_sample": True, "max_new_tokens": 9}))
    async with AsyncExitStack() as visit:
        async with fake_router(model) as router:
            page = await visit.enter_async_context(visiting(browser, router.http.base_url))
            neutral = dict.fromkeys(config, "off") | {"temperature": "1 (default)", "seed": "random"}
            assert await placeholders(page) == neutral | {"max_tokens": "all that fit"}
        await send(page, "hello")
        await expect(page.get_by_role("alert")).to_contain_text("no connection")
        await expect(page.locator("#status")).to_have_text("Unreachable")
        async with fake_router(other, port=router.ports["port"]) as router:
            await expect(page.locator("#status")).to_have_text("Ready")
            await expect(page.get_by_role("alert")).to_be_hidden()
            await expect(page.locator("#prompt")).to_have_value("hello")

            await set_sampling(page, dict.fromkeys(GREEDY, ""))
            stated = {name: f"{value} (model)" for name, value in config.items()} | {"seed": "random"}
            for tab, limit, source in (("chat", 9, "model"), ("completion", 16, "default")):
                await page.locator(f"#{tab}-tab").click()
                assert await placeholders(page) == stated | {"max_tokens": f"{limit} ({source})"}
                await send(page, "hello")
                await expect(page.locator(f"#{tab} .figures")).to_contain_text(f" {limit} tokens ")
                applied = last_admission(router).sampling
                assert {name: getattr(applied, name) for name in config} == pytest.approx(config)


async def test_clear_and_enter_reach_no_further_than_they_should(page, router):
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
    await page.locator("#prompt").fill("a draft")
    for field in await page.locator("#sampling input").all():
        await field.press("Enter")
    await send_and_hold(page, router, "hello", after_steps=8)
    await page.locator("#completion-tab").click()
    await page.locator("#clear").click()
    router.shard.gate.set()
    await expect(page.locator("#chat .figures")).to_contain_text(re.compile("24 tokens .* reached the token limit"))
    assert [body["messages"] for body in sent] == [[{"role": "user", "content": "hello"}]]

    await page.locator("#chat-tab").click()
    await send_and_hold(page, router, "again")
    await page.locator("#clear").click()
    await expect(page.locator("#send")).to_be_enabled()
    await expect(page.locator("article")).to_have_count(0)


@pytest.mark.models
@pytest.mark.parametrize(("width", "height"), [(1280, 800), (844, 390), (390, 720), (320, 568)])
async def test_the_conversation_has_half_the_screen_and_stop_stays_on_it(page, router, width, height):
    async def check():
        for name in ("stop", "send", "prompt", "status"):
            await expect(page.locator(f"#{name}")).to_be_in_viewport(ratio=1)
        assert (await page.locator("#chat").bounding_box())["height"] > height / 2
        assert await page.locator("html").evaluate("it => [it.scrollWidth, it.scrollHeight]") == [width, height]

    await set_sampling(page, {"max_tokens": 200})
    await page.set_viewport_size({"width": width, "height": height})
    await check()
    router.shard.script = router.shards[1].script = router.model.tokenizer.encode("the\n")
    await send_and_hold(page, router, "unbroken" * 20, after_steps=80)
    await expect(page.locator(".line-break").nth(25)).to_be_attached()
    await expect(page.locator(".figures")).to_be_in_viewport()
    await check()
    if width < 900:
        await page.locator("#settings-toggle").click()
    await page.get_by_label("Top-k").fill("3")
    await check()
    await page.locator("#chat-tab").click()
    await page.set_viewport_size({"width": width, "height": height - 100})  # as when a keyboard comes up
    await expect(page.locator(".figures")).to_be_in_viewport()


@pytest.mark.models
async def test_a_setting_that_is_no_number_is_shown_and_not_sent_as_empty(page, router):
    await page.get_by_label("Top-p").press_sequentially("1e")
    await page.set_viewport_size({"width": 390, "height": 720})
    await page.locator("#prompt").fill("hello")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Top-p")).to_be_focused()
    await expect(page.locator("#prompt")).to_have_value("hello")


async def test_tokens_that_take_no_room_can_be_pointed_at(page):
    labels = {"\n": r'"\n"', "\n\n": r'"\n\n"', "\r": r'"\r"', "\u200b": r'"\u{200b}"', "\x7f": r'"\u{7f}"'}
    logprobs = {"content": [{"token": token, "logprob": -1, "top_logprobs": []} for token in labels]}
    chunk = {"choices": [{"delta": {"content": "".join(labels)}, "logprobs": logprobs}]}
    stream = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    await page.route("**/v1/chat/completions", lambda route: route.fulfill(body=stream))
    await send(page, "hello")
    assert await page.locator(".token").all_text_contents() == list(labels)  # the marks are not text
    for token, label in zip(await page.locator(".token").all(), labels.values(), strict=True):
        box = await token.evaluate("token => token.getClientRects()[0].toJSON()")
        await page.mouse.move(box["x"] + 3, box["y"] + box["height"] / 2)
        await expect(page.locator("#tip .chosen")).to_have_text(label)


@pytest.mark.models
@pytest.mark.parametrize("cdn", ["refuses", "hangs", "answers"])
async def test_the_docs_link_to_the_spec_whatever_the_internet_does(browser, router, cdn):
    viewer = "function SwaggerUIBundle({url, dom_id}) { document.querySelector(dom_id).textContent = url }"
    handlers = {
        "refuses": lambda route: route.abort(),
        "hangs": lambda route: None,
        "answers": lambda route: route.fulfill(body=viewer),
    }
    async with await browser.new_page(base_url=str(router.http.base_url)) as page:
        await page.route(re.compile("^https:"), handlers[cdn])
        await page.goto("/docs", wait_until="commit")
        expected = {"refuses": "could not be loaded", "hangs": "Loading", "answers": "/api-doc/openapi.json"}
        await expect(page.get_by_text(expected[cdn])).to_be_visible()
        async with page.expect_response("**/openapi.json") as spec:
            await page.get_by_role("link", name="OpenAPI spec").click()
        assert (await spec.value).ok


async def test_a_server_that_loads_a_model_without_a_chat_template(page):
    info = await (await page.request.get("/info")).json()
    await page.locator("#prompt").fill("typed early")
    for code, status in ((404, "No language model"), (503, "Loading")):
        await page.route("**/info", lambda route, _, code=code: route.fulfill(status=code))
        await page.reload()
        await expect(page.locator("#status")).to_have_text(status)
    await page.route("**/info", lambda route: route.fulfill(json=info | {"has_chat_template": False}))
    await expect(page.locator("#status")).to_have_text("Ready")
    await expect(page.locator("#completion")).to_be_visible()
    await expect(page.locator("#chat-tab")).to_be_disabled()
    await expect(page.locator("#prompt")).to_have_value("typed early")


@pytest.mark.models
async def test_images_are_attached_sent_and_never_crowd_out_text(browser, page, tmp_path):
    hand_over = """([kind, bytes, type]) => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(bytes)], "given", { type }));
        const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
        const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
        document.querySelector("#prompt").dispatchEvent(event);
    }"""
    red, green, blue = (file_of(picture(colour=colour)) for colour in ("red", "green", "blue"))
    await expect(page.locator("#attach")).to_be_hidden()
    async with (
        fake_router(tmp_path, image_layout=write_image_tokenizer(tmp_path)) as router,
        visiting(browser, router.http.base_url) as page,
    ):
        attached = page.locator("#attached img")

        async def attach(file):
            async with page.expect_file_chooser() as chooser:
                await page.locator("#attach").click()
            await (await chooser.value).set_files({"name": "a.png", "mimeType": "image/png", "buffer": file})
            await expect(attached).to_have_count(1)

        await attach(red)
        for count, (kind, file) in enumerate([("paste", green), ("drop", blue)], 2):
            await page.evaluate(hand_over, [kind, list(file), "image/png"])
            await expect(attached).to_have_count(count)
        await page.evaluate(hand_over, ["drop", [1], "application/pdf"])
        await expect(page.locator("#error")).to_contain_text("given is not a JPEG")
        await page.get_by_label("Remove image 2").click()
        await page.locator("#completion-tab").click()
        await expect(page.locator("#attached")).to_be_hidden()
        await page.locator("#chat-tab").click()
        await page.reload()
        await expect(attached.last).to_be_visible()
        [asked] = (await send(page, ""))["messages"]
        assert [part["image_url"]["url"] for part in asked["content"]] == [data_url(red), data_url(blue)]
        assert router.shard.files == [red, blue]
        await expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 90)

        await attach(red[:-40])
        await send(page, "and this?")
        await expect(page.locator("#error")).to_contain_text("damaged")
        await page.get_by_label("Remove image 1").click()

        await attach(red + bytes(6 << 20))  # more than the storage holds
        await page.reload()
        await expect(page.locator("#prompt")).to_have_value("and this?")
        await expect(page.get_by_text("[image not kept]")).to_have_count(3)
        await expect(page.locator(".token").first).to_be_visible()
        assert (await send(page, "go on"))["messages"][-1]["content"] == "go on"
