"""A model's meaning: the CPU provider with optimisation off, so that no fused kernel changes the rounding."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TypeVar

import onnx_ir as ir
import onnxruntime as ort

from qdqsel import limits
from qdqsel.errors import QdqselError, gist
from qdqsel.files import scratch
from qdqsel.graph.excerpts import excerpt, showing
from qdqsel.graph.values import size_of
from qdqsel.runtime import provider
from qdqsel.runtime.bf16 import run_session
from qdqsel.runtime.feeds import Feed, State, stream
from qdqsel.runtime.runnable import runnable
from qdqsel.runtime.tags import Tags, write_tagged

_Key = TypeVar("_Key")
_STRETCH_ELEMENTS = 1 << 25  # of watched values, which is 128 MB


class CpuError(QdqselError):
    """The CPU provider cannot load or run a model."""

    def __init__(self, cause: str, nodes: Sequence[str] = ()) -> None:
        super().__init__(
            f"ONNX Runtime cannot run the model on the CPU: {cause}. "
            "Check the model, pass valid samples with --data, or skip the gates with --no-verify."
        )
        self.cause, self.nodes = cause, nodes


class CpuSession:
    def __init__(self, session: ort.InferenceSession, tags: Tags | None = None) -> None:
        self._session, self._tags = session, tags

    def __call__(self, feed: Feed) -> Feed:
        inputs, options = {each.name: feed[each.name] for each in self._session.get_inputs()}, ort.RunOptions()
        options.log_severity_level = 4
        watchdog = threading.Timer(limits.CPU_SECONDS, setattr, (options, "terminate", True))  # a Loop may never end
        watchdog.daemon = True
        watchdog.start()
        try:
            return run_session(self._session, inputs, options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            cause = f"no result in {limits.CPU_SECONDS} s" if options.terminate else gist(error)
            raise CpuError(*self._tags.read(cause) if self._tags else (cause,)) from None
        finally:
            watchdog.cancel()

    def close(self) -> None:
        """Free its weights, whoever may still hold this object."""
        del self._session


def quiet_options(domains: Iterable[str], many_runs: bool = False) -> ort.SessionOptions:
    """Options for the CPU. For `many_runs`, each weight is dequantized once, and memory is kept between runs."""
    options, levels = ort.SessionOptions(), ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if many_runs else levels.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = many_runs
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    provider.add_custom_ops(options, domains)
    return options


@contextmanager
def open_on_cpu(model: ir.Model, many_runs: bool = False) -> Iterator[CpuSession]:
    # ONNX Runtime can fail to inline an If whose condition it finds constant.
    options = quiet_options(model.opset_imports, many_runs and not any(node.op_type == "If" for node in model.graph))
    with scratch() as folder:
        path = folder / "model.onnx"
        tags = write_tagged(runnable(model), path)
        try:
            session = CpuSession(ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0), tags)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CpuError(*tags.read(gist(error).replace(str(path), "the model"))) from None
        with closing(session):
            yield session


def run_on_cpu(model: ir.Model, feeds: Iterable[Feed], state: State | None = None) -> list[Feed]:
    with open_on_cpu(model) as run:
        return list(stream(run, feeds, state or {}))


def watch(
    model: ir.Model, names: Iterable[str], feeds: Iterable[Feed], state: State, only: bool = False
) -> Iterator[Feed]:
    """For each sample, its inputs and outputs and the named values of the main graph."""
    made = {value.name for node in model.graph for value in node.outputs}
    shown = [name for name in names if name in made]
    with open_on_cpu(showing(model, shown, only and bool(shown) and not state)) as run:
        yield from stream(lambda feed: feed | run(feed), feeds, state)


@contextmanager
def open_as_needed(model_for: Callable[[_Key], ir.Model], most: int) -> Iterator[Callable[[_Key], CpuSession]]:
    """Open a session for each key when it is first asked for, and keep the last `most` of them."""
    opened: dict[_Key, tuple[CpuSession, ExitStack]] = {}

    def session(key: _Key) -> CpuSession:
        if key not in opened:
            if len(opened) == most:
                opened.pop(next(iter(opened)))[1].close()
            stack = everything.enter_context(ExitStack())
            opened[key] = stack.enter_context(open_on_cpu(model_for(key))), stack
        return opened[key][0]

    with ExitStack() as everything:
        yield session


def watch_in_stretches(model: ir.Model, names: Collection[str], feeds: Iterable[Feed]) -> Iterator[Iterator[Feed]]:
    """For each sample, the named values of one stretch of the graph after another. Only those are held at a time."""
    stretches, held = [list[ir.Node]()], 0
    for node in model.graph:
        if held > _STRETCH_ELEMENTS:
            stretches.append([])
            held = 0
        stretches[-1].append(node)
        held += sum(size_of(value) for value in node.outputs if value.name in names)
    if len(stretches) == 1:
        yield from (iter([seen]) for seen in watch(model, names, feeds, {}))
        return
    shown = showing(model, (value.name or "" for node in model.graph for value in node.outputs if value.name in names))
    copies = {node.name: node for node in shown.graph}
    pieces = [excerpt(shown, [copies[node.name] for node in each if node.name in copies]) for each in stretches]
    pieces = [piece for piece in pieces if piece.graph.outputs]
    last_read = {value.name: n for n, piece in enumerate(pieces) for value in piece.graph.inputs}

    def stretches_of(live: Feed) -> Iterator[Feed]:
        yield dict(live)
        for number, run in enumerate(runs):
            made = run(live)
            live = {name: x for name, x in (live | made).items() if last_read.get(name, 0) > number}
            yield made

    with ExitStack() as stack:
        runs = [stack.enter_context(open_on_cpu(piece)) for piece in pieces]
        yield from map(stretches_of, feeds)
