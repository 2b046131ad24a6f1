"""The child process that talks to the HTP backend. `process` starts it, and names the folder of each job.

It reads job.json, model.onnx and in-N.npz from the folder, and writes outcome.json and out-N.npz.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import itertools
import json
import os
import queue
import shutil
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import onnxruntime as ort

from qdqsel.errors import QdqselError, gist
from qdqsel.files import fingerprint
from qdqsel.runtime import host, provider
from qdqsel.runtime.bf16 import run_session
from qdqsel.runtime.cores import on_one_core
from qdqsel.runtime.cpu_time import exiting_after
from qdqsel.runtime.feeds import Feed, contents, load_feed, save_feed, stream
from qdqsel.runtime.process import DONE, LAST, SAMPLE

_FLOAT_TYPES = {0x216, 0x232}  # QNN's codes for fp16 and fp32
_COMPILED = Path("compiled")  # the provider gets relative paths, since on Windows it misreads any that is not ASCII
_TIMED_RUNS = 20  # the median of these outlasts the first, slow runs


class _BackendFailure(Exception):
    """The job's result, rather than a fault of this process."""


@contextlib.contextmanager
def _by_the_backend() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise _BackendFailure(gist(error)) from None


def _open(model: Path, job: dict[str, Any], extra: dict[str, str], config: dict[str, str]) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    provider.add_custom_ops(options, job["domains"])
    speed = provider.performance_options("burst" if job["timed"] else None)
    provider.add_to(options, job["soc_model"], speed | extra | job["provider_options"])
    with _by_the_backend():
        return ort.InferenceSession(model, options, enable_fallback=0)


def _near(context: str) -> str:
    return str(_COMPILED / Path(context).name)


def _named_after(model: Path, context: str) -> Path:
    """Copy a model under its context's name. Graphs are named after the path, and shared ones must differ."""
    return shutil.copyfile(model, Path(f"source-{Path(context).name}"))


def _deliver_context(destination: Path) -> None:
    """Copy a context into place. On Windows a moved file keeps the temporary folder's owner-only rights."""
    for stale in destination.iterdir():
        stale.unlink()
    for file in _COMPILED.iterdir():
        shutil.copyfile(file, destination / file.name)


def _compile(folder: Path, job: dict[str, Any]) -> ort.InferenceSession:
    extra = {"dump_json_qnn_graph": "1", "json_qnn_graph_dir": "."}
    extra |= {"enable_framework_op_trace": "1", "framework_op_trace_dir": "."} if job["trace"] else {}
    config = {provider.RECORD_PLACEMENT: "1"}
    if job["estimate"]:
        extra |= {"profiling_level": "basic", "profiling_file_path": "profile.csv"}
    if job["context"]:
        shutil.rmtree(_COMPILED, ignore_errors=True)  # ONNX Runtime will not overwrite an earlier attempt
        _COMPILED.mkdir()
        config |= {"ep.context_enable": "1", "ep.context_embed_mode": "0"}
        config |= {"ep.context_file_path": _near(job["context"])}
    numbers = itertools.count(job["samples"])
    for model, context, samples in job["sharing"]:
        config |= {"ep.share_ep_contexts": "1"}
        session = _open(_named_after(Path(model), context), job, {}, config | {"ep.context_file_path": _near(context)})
        for n in itertools.islice(numbers, samples):
            save_feed(folder / f"out-{n}.npz", _run(session, load_feed(folder / f"in-{n}.npz")))
    if job["sharing"]:
        last = config | {"ep.stop_share_ep_contexts": "1"}
        return _open(_named_after(Path("model.onnx"), job["context"]), job, extra, last)
    return _open(Path("model.onnx"), job, extra, config)


def _graph_dumps(folder: Path) -> list[Path]:
    """List each partition's graph dump, without the tensor logs and the trace that `QNN*` matches on Windows."""
    return list(folder.glob(f"{provider.NAME}*[0-9].json"))


def _kernels(folder: Path) -> list[tuple[str, str, bool]]:
    """For each QNN op: the names of its sources, its type, and whether it touches a float."""
    sources: dict[str, list[str]] = {}
    for trace in folder.glob("*op_trace.json"):
        for graph in json.loads(trace.read_text("utf-8")).get("subgraph_traces", []):
            for row in graph.get("op_mappings", []):
                sources[row["dst_name"]] = [each["name"] for each in row["sources"] if each["type"] == "OP"]
    found = []
    for dump in _graph_dumps(folder):
        graph = json.loads(dump.read_text("utf-8")).get("graph", {})
        for name, node in graph.get("nodes", {}).items():
            tensors = (graph["tensors"].get(each, {}) for each in node["input_names"] + node["output_names"])
            floats = any(tensor.get("data_type") in _FLOAT_TYPES for tensor in tensors)
            found.append((" ".join([name, *sources.get(name, [])]), node["type"], floats))
    return found


def _estimate(profile: Path) -> dict[str, Any]:
    with profile.open(encoding="utf-8", newline="") as file:
        rows = [(row["Event Identifier"] or "", row["Time"]) for row in csv.DictReader(file)]
    times = [int(value) for label, value in rows if label == "Simulated (Accelerator exec time us)"]
    uncosted = sum(int(value) for label, value in rows if label.startswith("Missing Ops"))
    read, spilled = (
        sum(int(value) for label, value in rows if label == kind) for kind in ("Input Fill", "Intermediate Spill")
    )
    return {
        "estimated_us": sum(times) if times else None,
        "uncosted_ops": uncosted,
        "read_bytes": read,
        "spilled_bytes": spilled,
    }


def _zeros(session: ort.InferenceSession) -> Feed:
    """The NPU takes as long for any values."""
    types = {each.name: each.type.removeprefix("tensor(").removesuffix(")") for each in session.get_inputs()}
    with _by_the_backend():
        return {
            each.name: np.zeros(
                each.shape, {"float": "float32", "bfloat16": "float32"}.get(types[each.name], types[each.name])
            )
            for each in session.get_inputs()
        }


class _Loaded(NamedTuple):
    """A compiled model, and what compiling it showed. The last one is kept for more samples."""

    key: str
    session: ort.InferenceSession
    facts: dict[str, Any]
    answers: dict[str, Feed]  # by the feed's fingerprint, since the emulator is slow


def _load(folder: Path, job: dict[str, Any]) -> _Loaded:
    with exiting_after(job.get("cpu_seconds")):
        session = _compile(folder, job)
    placed = session.get_provider_graph_assignment_info()
    facts: dict[str, Any] = {"partitions": sum(each.ep_name == provider.NAME for each in placed)}
    facts["assigned"] = [
        (node.name, node.op_type, number if each.ep_name == provider.NAME else None)
        for number, each in enumerate(placed)
        for node in each.get_nodes()
    ]
    facts |= {"kernels": _kernels(folder), "types_unknown": len(_graph_dumps(folder)) < facts["partitions"]}
    if (folder / "profile.csv").exists():
        facts |= _estimate(folder / "profile.csv")
    return _Loaded(job.get("key", ""), session, facts, {})


def _run(session: ort.InferenceSession, feed: Feed) -> Feed:
    given = {each.name: feed[each.name] for each in session.get_inputs()}
    with contextlib.nullcontext() if provider.has_npu() else on_one_core(), _by_the_backend():
        return run_session(session, given)


def _answer(loaded: _Loaded, feed: Feed) -> Feed:
    key = fingerprint(contents([{each.name: feed[each.name] for each in loaded.session.get_inputs()}]))
    if key not in loaded.answers:
        loaded.answers[key] = _run(loaded.session, feed)
    return loaded.answers[key]


def _measured_us(session: ort.InferenceSession, feed: Feed) -> int:
    times = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        _run(session, feed)
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) * 1e6)


class _Worker:
    def __init__(self, say: Callable[[bytes], object]) -> None:
        self._say = say
        self._loaded: _Loaded | None = None

    def _open(self, folder: Path, job: dict[str, Any], outcome: dict[str, Any]) -> _Loaded:
        if self._loaded and self._loaded.key and self._loaded.key == job.get("key"):
            loaded = self._loaded
        else:
            self._loaded = None  # first, since the backend keeps one chip's settings for all its sessions
            loaded = self._loaded = _load(folder, job)
        outcome |= loaded.facts
        if not job["context"]:
            return loaded
        _deliver_context(Path(job["context"]).parent)
        if job["samples"] and not job["sharing"]:
            del loaded
            self._loaded = None
            loaded = _Loaded("", _open(Path(_near(job["context"])), job, {}, {}), {}, {})
        return loaded

    def _work(self, folder: Path, job: dict[str, Any], outcome: dict[str, Any]) -> None:
        outcome.update(versions=provider.versions(), on_device=provider.has_npu(), chip=host.description())
        loaded = self._open(folder, job, outcome)
        session = loaded.session
        feeds = (load_feed(folder / f"in-{n}.npz") for n in range(job["samples"]))
        began = time.perf_counter()
        run = functools.partial(_run, session) if job["draws"] else functools.partial(_answer, loaded)
        for n, result in enumerate(stream(run, feeds, job["state"])):
            save_feed(folder / f"out-{n}.npz", result)
            self._say(SAMPLE)
            next_ends = (time.perf_counter() - began) / (n + 1) * (n + 2)
            if job.get("seconds") is not None and next_ends > job["seconds"] and n + 1 < job["samples"]:
                outcome["cut_short"] = True
                break
        if job["timed"] and outcome["on_device"]:
            feed = load_feed(folder / "in-0.npz") if job["samples"] else _zeros(session)
            outcome["measured_us"] = _measured_us(session, feed)

    def answer(self, folder: Path) -> bool:
        """Do the job in the folder, and say whether this process is fit for another."""
        job, outcome = dict[str, Any](), dict[str, Any]()
        try:
            job = json.loads((folder / "job.json").read_text("utf-8"))
            with contextlib.chdir(folder):
                self._work(folder, job, outcome)
        except _BackendFailure as failure:
            outcome["failure"] = str(failure)
        except (OSError, MemoryError, QdqselError, json.JSONDecodeError) as error:  # a full disk also cuts a dump short
            outcome["trouble"] = gist(error).rstrip(".") or "memory ran out"
        except Exception:
            outcome["bug"] = gist(traceback.format_exc(), 1000)
        (folder / "outcome.json").write_text(json.dumps(outcome), encoding="utf-8")
        return not (outcome.keys() & {"failure", "trouble", "bug"} or job.get("last"))


def _folders() -> Iterator[Path]:
    """The jobs that the parent names on stdin. When that closes, the parent is gone, and we exit even in mid-job.

    A copy is read, since on Windows a DLL that loads waits for any read of stdin itself to end.
    """
    named: queue.SimpleQueue[Path] = queue.SimpleQueue()

    def listen(pipe: IO[bytes]) -> None:
        for line in pipe:
            named.put(Path(json.loads(line)))
        os._exit(1)

    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=listen, args=(pipe,), daemon=True).start()
    while True:
        yield named.get()


def main() -> None:
    say = os.fdopen(os.dup(1), "wb", buffering=0).write
    os.dup2(2, 1)  # the libraries print to stdout too
    ort.set_default_logger_severity(3)
    ort.disable_telemetry_events()
    worker = _Worker(say)
    for folder in _folders():
        if not worker.answer(folder):
            break
        say(DONE)
    say(LAST)
    os._exit(0)  # the backend's own teardown can crash
