"""Validates structured-output grammars in trial processes, so that bad or costly ones never reach a shard."""

import asyncio
import hashlib
import json
import logging
import math
import signal
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict
from contextlib import suppress

from phalanx_router.errors import InvalidRequestError, UnavailableError
from phalanx_router.replicas.pool import ReplicaPool
from phalanx_router.text import grammar_trial
from phalanx_router.text.grammars import LarkSource
from phalanx_router.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_REMEMBERED_VERDICTS = 4096
# Even processor time grows when cores are shared, so a refusal is kept only long enough to spare a burst its trials.
_REFUSAL_SECONDS = 10
_WAIT_SECONDS = 20
_WALL_SECONDS = 60
# Those of a trial that runs out of time, of memory, or of stack. Any other comes from outside.
_SIGNALS_OF_LIMITS = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)

_Fault = tuple[int, str]  # which of the grammars tried, and what is wrong with it


class GrammarChecker:
    def __init__(self, tokenizer: Tokenizer, replicas: ReplicaPool, num_workers: int) -> None:
        self._arguments = [str(tokenizer.path), *map(str, sorted(tokenizer.eos_ids))]
        self._replicas = replicas
        self._turns = asyncio.Semaphore(num_workers)
        self._idle_workers: list[Process] = []  # started on demand; they leave when their input closes
        self._verdicts: OrderedDict[bytes, tuple[_Fault | None, float]] = OrderedDict()  # each until that time

    async def prepare(self, source: LarkSource | str) -> None:
        source = LarkSource(source) if isinstance(source, str) else source
        grammars = json.dumps([*(piece for _, piece in source.pieces), source.text]).encode()
        digest = hashlib.sha256(grammars).digest()
        fault = await self._verdict(digest, grammars)
        index, problem = fault or (len(source.pieces), await self._replicas.prepare_grammar(source.text))
        if index < len(source.pieces):
            raise source.pieces[index][0].error(problem)
        if problem:
            raise InvalidRequestError(source.field, problem)

    async def aclose(self) -> None:
        while self._idle_workers:
            await _stop(self._idle_workers.pop())

    async def _verdict(self, digest: bytes, grammars: bytes) -> _Fault | None:
        if not self._remembers(digest):
            try:
                await asyncio.wait_for(self._turns.acquire(), _WAIT_SECONDS)
            except TimeoutError:
                raise _passing_trouble(f"other grammars kept every trial process busy for {_WAIT_SECONDS} s") from None
            try:
                if not self._remembers(digest):
                    fault = await asyncio.wait_for(self._trial(grammars), _WALL_SECONDS)
                    self._verdicts[digest] = fault, time.monotonic() + _REFUSAL_SECONDS if fault else math.inf
            except TimeoutError:
                raise _passing_trouble(f"its trial got too little processor time in {_WALL_SECONDS} s") from None
            finally:
                self._turns.release()
        self._verdicts.move_to_end(digest)
        if len(self._verdicts) > _REMEMBERED_VERDICTS:
            self._verdicts.popitem(last=False)
        return self._verdicts[digest][0]

    def _remembers(self, digest: bytes) -> bool:
        return digest in self._verdicts and time.monotonic() < self._verdicts[digest][1]

    async def _trial(self, grammars: bytes) -> _Fault | None:
        self._idle_workers = [worker for worker in self._idle_workers if worker.returncode is None]
        worker = self._idle_workers.pop() if self._idle_workers else await self._start_worker()
        assert worker.stdin is not None and worker.stdout is not None
        index, answer = 0, b""
        try:
            with suppress(RuntimeError):  # uvloop's word for a pipe that has just closed
                worker.stdin.write(grammars + b"\n")
            while (line := await worker.stdout.readline()) == b"\n":
                index += 1
            if not (answer := line):
                if (status := await worker.wait()) < 0 and -status not in _SIGNALS_OF_LIMITS:
                    raise _passing_trouble(f"its trial process {_ending(status)}")
                limits = f"{grammar_trial.TRIAL_SECONDS} s and the memory allowed"
                return index, f"is too costly: it did not compile within {limits}"
        finally:
            if answer:
                self._idle_workers.append(worker)
            else:
                await _stop(worker)
        problem: str | None = json.loads(answer)
        return (index, problem) if problem else None

    async def _start_worker(self) -> Process:
        # What it prints as it dies may quote the grammar, which does not belong in the log.
        command = [sys.executable, "-P", "-m", grammar_trial.__name__, *self._arguments]
        try:
            worker = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        except OSError as error:
            raise _passing_trouble("no trial process could start", str(error)) from None
        assert worker.stdout is not None
        try:
            line = await worker.stdout.readline()
            if cause := json.loads(line) if line else f"it {_ending(await worker.wait())}":
                raise _passing_trouble("no trial process could start", cause)
        except BaseException:
            await _stop(worker)
            raise
        return worker


def _passing_trouble(problem: str, cause: str = "") -> UnavailableError:
    """It says nothing about the grammar. `cause` may name the server's files, so only the log has it."""
    logger.warning(f"a grammar could not be checked: {problem}" + (f": {cause}" if cause else ""))
    return UnavailableError(f"the grammar could not be checked just now: {problem}")


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


async def _stop(worker: Process) -> None:
    if worker.returncode is None:
        with suppress(ProcessLookupError):
            worker.kill()
    await worker.communicate()
