"""A trouble that passes says nothing about a grammar."""

import asyncio
import errno
import signal
from types import SimpleNamespace

import pytest

from phalanx_router.errors import InvalidRequestError, UnavailableError
from phalanx_router.text import grammar_checker
from phalanx_router.text.grammar_checker import GrammarChecker
from tests.support.checkpoints import write_tokenizer
from tests.support.fake_shard import eventually, fake_router

GRAMMAR = 'start: "b"'


@pytest.fixture
async def checker(tokenizer_directory):
    tokenizer = SimpleNamespace(path=tokenizer_directory / "tokenizer.json", eos_ids={0})
    checker = GrammarChecker(tokenizer, SimpleNamespace(prepare_grammar=lambda _: asyncio.sleep(0, "")), num_workers=1)
    yield checker
    await checker.aclose()


async def start_frozen_trial(checker):
    await checker.prepare('start: "a"')
    [worker] = checker._idle_workers
    worker.send_signal(signal.SIGSTOP)
    trial = asyncio.create_task(checker.prepare(GRAMMAR))
    await eventually(lambda: not checker._idle_workers)
    return worker, trial


async def test_a_killed_trial(checker, caplog):
    worker, trial = await start_frozen_trial(checker)
    worker.kill()
    with pytest.raises(UnavailableError):
        await trial
    assert "was killed by signal 9" in caplog.text
    await checker.prepare(GRAMMAR)


async def test_a_trial_that_gets_no_processor(checker, monkeypatch, caplog):
    await checker.prepare('start: "a"')
    with monkeypatch.context() as patch:
        patch.setattr(grammar_checker, "_WALL_SECONDS", 0.3)
        patch.setattr(grammar_checker, "_WAIT_SECONDS", 0.01)
        _, trial = await start_frozen_trial(checker)
        for attempt in (checker.prepare(GRAMMAR), trial):
            with pytest.raises(UnavailableError):
                await attempt
    assert "every trial process busy" in caplog.text and "too little processor time" in caplog.text
    await checker.prepare(GRAMMAR)


async def test_no_file_for_a_process(checker, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(asyncio, "create_subprocess_exec", refuse)
        await checker.prepare(GRAMMAR)
    assert "Too many open files" in caplog.text
    await checker.prepare(GRAMMAR)


async def test_a_refusal_for_time_lapses(checker, monkeypatch):
    monkeypatch.setattr(grammar_checker, "_REFUSAL_SECONDS", 0)
    worker, trial = await start_frozen_trial(checker)
    worker.send_signal(signal.SIGPROF)  # as when its time is up
    worker.send_signal(signal.SIGCONT)
    with pytest.raises(InvalidRequestError, match="too costly"):
        await trial
    await checker.prepare(GRAMMAR)


async def test_a_missing_or_half_written_model_directory(tmp_path, caplog):
    (directory := tmp_path / "model").mkdir()
    async with fake_router(write_tokenizer(directory)) as router:
        body = {"prompt": "a", "max_tokens": 1, "guided_regex": "a+"}
        directory.rename(tmp_path / "away")
        reply = await router.http.post("/v1/completions", json=body)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1") and str(directory) not in reply.text
        assert f"cannot read {directory}/tokenizer.json: No such file" in caplog.text
        directory.mkdir()
        (directory / "tokenizer.json").write_text("{")
        assert (await router.http.post("/v1/completions", json=body)).status_code == 503
        (tmp_path / "away/tokenizer.json").replace(directory / "tokenizer.json")
        assert (await router.http.post("/v1/completions", json=body)).is_success
