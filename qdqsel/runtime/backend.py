"""Asking the real provider: a job goes into a folder, a runner runs it, and the answer is read back."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from qdqsel import limits, progress
from qdqsel.files import fingerprint, scratch, sha256
from qdqsel.graph import io
from qdqsel.graph.ops import RANDOM
from qdqsel.graph.values import walk
from qdqsel.htp.pinning import with_weights_passed_in
from qdqsel.htp.targets import Target, check_device
from qdqsel.runtime import host, provider
from qdqsel.runtime.feeds import Feed, State, load_feed, save_feed
from qdqsel.runtime.htp_run import HtpRun, interpret
from qdqsel.runtime.process import BackendProcess, run_here
from qdqsel.runtime.tags import Tags, unseed, write_tagged

Runner = Callable[[Path], None]  # runs the job in a folder, and leaves outcome.json and the outputs there
_TINY = """<ir_version: 10, opset_import: ["" : 21]> tiny (uint8[2] x) => (uint8[2] y) <float s = {1}, uint8 z = {0}> {
    a = DequantizeLinear(x, s, z)  b = Add(a, a)  y = QuantizeLinear(b, s, z) }"""


_LARGE_BYTES = 64 << 20  # after compiling so many weights, only a fresh process gives its memory back


class Sharer(NamedTuple):
    """A further model that is compiled into the same binary, with one copy of equal weights."""

    context: Path
    model: ir.Model
    feeds: Sequence[Feed] = ()  # their answers come after the question's own


class Question(NamedTuple):
    """What the backend is to do with a model."""

    soc_model: int | None
    feeds: Sequence[Feed] = ()
    state: State = MappingProxyType({})
    options: Mapping[str, str] = MappingProxyType({})  # for the provider
    estimate: bool = False  # ask for the compiler's latency estimate
    timed: bool = False  # on a device, measure the latency
    context: Path | None = None  # compile to this path, and run the feeds on what is loaded back from there
    sharing: Sequence[Sharer] = ()  # the emulator cannot load their binary, so the compiling sessions run the feeds
    binaries: Sequence[Path] = ()  # those that the model names, if it is a compiled one
    seconds: float | None = None  # once the feeds have taken this long, leave the rest out
    cpu_seconds: float | None = None  # give up once compiling has taken so much CPU time


def latency_question(target: Target, options: Mapping[str, str]) -> Question:
    """Ask for the estimate, with the nearest arch's costs and the chip's own VTCM. A device is timed instead."""
    if host.has_npu():
        return Question(target.soc_model, options=options, timed=True)
    return Question(target.costs.soc_model, options={"vtcm_mb": str(target.vtcm_mb), **options}, estimate=True)


class _Job(NamedTuple):
    """A question, written to a folder. It no longer needs the model, so another thread may wait for the answer."""

    folder: Path
    question: Question
    tags: Tags
    key: str  # equal for jobs that compile the same

    def answer(self) -> HtpRun:
        folder, question = self.folder, self.question
        run = interpret(json.loads((folder / "outcome.json").read_text("utf-8")), self.tags)
        if not run.failure:
            run.outputs = [load_feed(folder / f"out-{n}.npz") for n in range(len(list(folder.glob("out-*.npz"))))]
        if run.on_device:
            check_device(run.chip, question.soc_model)
            run.estimated_us = run.measured_us
        if question.context and not run.failure and any(node.op in RANDOM for node in self.tags.nodes):
            unseed(question.context)
        return run


def _pose(folder: Path, model: ir.Model, question: Question) -> _Job:
    if provider.is_installed():  # a runner may take the job elsewhere
        provider.warn_if_untested()
    model = with_weights_passed_in(model) if question.context else model
    tags = write_tagged(model, folder / "model.onnx")
    for binary in question.binaries:
        shutil.copyfile(binary, folder / binary.name)
    draws = any(node.op in RANDOM for node in tags.nodes)
    job: dict[str, object] = {
        "soc_model": question.soc_model,
        "estimate": question.estimate,
        "provider_options": dict(sorted(question.options.items())),
        "domains": list(model.opset_imports),
        # The provider's op trace crashes on an absent output.
        "trace": not question.estimate and all(value.name for node in walk(model.graph) for value in node.outputs),
        "timed": question.timed,
    }
    key = fingerprint([job, *map(sha256, sorted(folder.iterdir()))])
    job |= {
        # A session that has drawn random numbers would go on with others, so no further job may take it up.
        "key": "" if question.context else folder.name if draws else key,
        "draws": draws,
        "samples": len(question.feeds),
        "state": dict(question.state),
        "seconds": question.seconds,
        "cpu_seconds": question.cpu_seconds,
        "context": question.context and str(question.context.absolute()),
        "sharing": [
            (str(io.write(each.model, folder / f"shared-{n}.onnx")), str(each.context), len(each.feeds))
            for n, each in enumerate(question.sharing)
        ],
        "last": bool(question.context) or (not question.feeds and io.weight_bytes(model) > _LARGE_BYTES),
    }
    for n, feed in enumerate([*question.feeds, *(feed for each in question.sharing for feed in each.feeds)]):
        save_feed(folder / f"in-{n}.npz", feed)
    (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
    return _Job(folder, question, tags, key)


class Backend(BackendProcess):
    """The real provider, in one child process. It compiles no model twice in a row, and estimates none twice."""

    def __init__(self) -> None:
        super().__init__()
        self._waiter = ThreadPoolExecutor(1)
        self._estimates: dict[str, Future[HtpRun]] = {}

    def __exit__(self, *_: object) -> None:
        self._waiter.shutdown(wait=False, cancel_futures=True)
        super().__exit__()

    def _posed(self, model: ir.Model, question: Question) -> _Job:
        self.start()
        return _pose(Path(tempfile.mkdtemp(dir=self.folder)), model, question)

    def _answer(self, job: _Job, timeout: float, on_sample: Callable[[], object] = int) -> HtpRun:
        try:
            self.run(job.folder, timeout, on_sample)
            return job.answer()
        finally:
            shutil.rmtree(job.folder, ignore_errors=True)

    def ask(self, model: ir.Model, question: Question, timeout: float = limits.BACKEND_SECONDS) -> HtpRun:
        """Load the model on the HTP and run the question's feeds. A crash is an answer like any other."""
        with progress.counting(len(question.feeds)) as advance:
            return self._answer(self._posed(model, question), timeout, advance)

    @contextmanager
    def session(self, model: ir.Model, question: Question) -> Iterator[Callable[[Feed], HtpRun]]:
        """Open a model for feeds that come one at a time, as when each follows from the last answer."""
        self.finish_estimates()  # one would take the session's place in the child
        job = self._posed(model, question._replace(feeds=[{}]))

        def ask(feed: Feed) -> HtpRun:
            save_feed(job.folder / "in-0.npz", feed)
            self.run(job.folder)
            return job.answer()

        try:
            yield ask
        finally:
            shutil.rmtree(job.folder, ignore_errors=True)

    def finish_estimates(self) -> None:
        """Wait for those that were started."""
        futures.wait(self._estimates.values())

    def estimate(
        self, model: ir.Model, target: Target, options: Mapping[str, str], cpu_seconds: float | None = None
    ) -> Future[HtpRun]:
        """Start estimating the model's latency, and return at once, so that this process can work meanwhile."""
        job = self._posed(model, latency_question(target, options)._replace(cpu_seconds=cpu_seconds))
        if job.key in self._estimates:
            shutil.rmtree(job.folder, ignore_errors=True)
        else:
            self._estimates[job.key] = self._waiter.submit(self._answer, job, limits.BACKEND_SECONDS)
        if job.question.timed:  # our own work would disturb a measurement
            self.finish_estimates()
        return self._estimates[job.key]


def ask(model: ir.Model, question: Question, runner: Runner = run_here) -> HtpRun:
    """Put one question to a backend of its own, which `runner` may find on another machine."""
    with scratch() as folder:
        job = _pose(folder, model, question)
        runner(folder)
        return job.answer()


def estimate(model: ir.Model, target: Target, options: Mapping[str, str] | None = None) -> HtpRun:
    return ask(model, latency_question(target, options or {}))


def try_tiny_model(
    soc_model: int | None, runner: Runner = run_here, options: Mapping[str, str] = MappingProxyType({})
) -> HtpRun:
    """Run a model that any working backend runs, so that a failure is the machine's."""
    model = onnx.parser.parse_model(_TINY)
    run = ask(ir.from_proto(model), Question(soc_model, [{"x": np.array([1, 2], np.uint8)}], options=options), runner)
    if not run.failure and (not run.partitions or run.outputs[0]["y"].tolist() != [2, 4]):
        run.failure = "its answer is wrong" if run.partitions else "the provider leaves it to the CPU"
    return run


def backend_if(wanted: bool) -> AbstractContextManager[Backend | None]:
    """A backend for a `with` block, or None where nothing is to be verified."""
    return Backend() if wanted else nullcontext()
