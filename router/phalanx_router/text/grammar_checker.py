"""Validates structured-output grammars in trial processes, so that bad or costly ones never reach a shard."""

import asyncio
import hashlib
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict

from phalanx_router.errors import InvalidRequestError, OverloadedError
from phalanx_router.replicas.pool import ReplicaPool
from phalanx_router.text import grammar_trial
from phalanx_router.text.grammars import LarkSource
from phalanx_router.text.tokenizer import Tokenizer

_REMEMBERED_VERDICTS = 4096
_WAIT_SECONDS = 20

_Fault = tuple[int, str]  # which of the grammars tried, and what is wrong with it


class GrammarChecker:
    def __init__(self, tokenizer: Tokenizer, replicas: ReplicaPool, num_workers: int) -> None:
        self._arguments = [str(tokenizer.path), *map(str, sorted(tokenizer.eos_ids))]
        self._replicas = replicas
        self._turns = asyncio.Semaphore(num_workers)
        self._idle_workers: list[Process] = []  # started on demand; they leave when their input closes
        self._faults: OrderedDict[bytes, _Fault | None] = OrderedDict()

    async def prepare(self, source: LarkSource | str) -> None:
        source = LarkSource(source) if isinstance(source, str) else source
        grammars = json.dumps([*(piece for _, piece in source.pieces), source.text]).encode()
        digest = hashlib.sha256(grammars).digest()
        if digest not in self._faults:
            try:
                await asyncio.wait_for(self._turns.acquire(), _WAIT_SECONDS)
            except TimeoutError:
                raise OverloadedError("too many new grammars are waiting to be compiled") from None
            try:
                if digest not in self._faults:
                    self._faults[digest] = await self._trial(grammars)
            finally:
                self._turns.release()
        self._faults.move_to_end(digest)
        if len(self._faults) > _REMEMBERED_VERDICTS:
            self._faults.popitem(last=False)
        index, problem = self._faults[digest] or (len(source.pieces), await self._replicas.prepare_grammar(source.text))
        if index < len(source.pieces):
            raise source.pieces[index][0].error(problem)
        if problem:
            raise InvalidRequestError(source.field, problem)

    async def aclose(self) -> None:
        while self._idle_workers:
            await _stop(self._idle_workers.pop())

    async def _trial(self, grammars: bytes) -> _Fault | None:
        self._idle_workers = [worker for worker in self._idle_workers if worker.returncode is None]
        worker = self._idle_workers.pop() if self._idle_workers else await self._start_worker()
        assert worker.stdin is not None and worker.stdout is not None
        index, answer = 0, b""
        try:
            worker.stdin.write(grammars + b"\n")
            while (line := await worker.stdout.readline()) == b"\n":
                index += 1
            answer = line
        finally:
            if answer:
                self._idle_workers.append(worker)
            else:
                await _stop(worker)
        if not answer:
            limits = f"{grammar_trial.TRIAL_SECONDS} s and the memory allowed"
            return index, f"is too costly: it did not compile within {limits}"
        problem: str | None = json.loads(answer)
        return (index, problem) if problem else None

    async def _start_worker(self) -> Process:
        # What it prints as it dies may quote the grammar, which does not belong in the log.
        command = [sys.executable, "-P", "-m", grammar_trial.__name__, *self._arguments]
        return await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)


async def _stop(worker: Process) -> None:
    if worker.returncode is None:
        worker.kill()
    await worker.communicate()
