"""A model's meaning: the CPU provider with optimisation off, so that no fused kernel changes the rounding."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx_ir as ir
import onnxruntime as ort

from qdqsel import limits
from qdqsel.errors import QdqselError, gist
from qdqsel.files import scratch
from qdqsel.graph import io
from qdqsel.graph.variants import runnable
from qdqsel.runtime import provider
from qdqsel.runtime.feeds import Feed, State, stream


class CpuError(QdqselError):
    """The CPU provider cannot load or run a model."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"ONNX Runtime cannot run the model on the CPU: {cause}. "
            "Check the model, pass valid samples with --data, or skip the gates with --no-verify."
        )
        self.cause = cause


class CpuSession:
    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session
        self._inputs = [each.name for each in session.get_inputs()]
        self._outputs = [each.name for each in session.get_outputs()]

    def __call__(self, feed: Feed) -> Feed:
        options = ort.RunOptions()
        options.log_severity_level = 4
        watchdog = threading.Timer(limits.CPU_SECONDS, setattr, (options, "terminate", True))  # a Loop may never end
        watchdog.daemon = True
        watchdog.start()
        try:
            results = self._session.run(None, {name: feed[name] for name in self._inputs}, options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CpuError(f"no result in {limits.CPU_SECONDS} s" if options.terminate else gist(error)) from None
        finally:
            watchdog.cancel()
        return dict(zip(self._outputs, results))


@contextmanager
def open_on_cpu(model: ir.Model, reuse_memory: bool = False) -> Iterator[CpuSession]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = reuse_memory  # faster for many runs, and larger
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")
    provider.add_custom_ops(options, model.opset_imports)
    with scratch() as folder:
        path = io.write(runnable(model), folder / "model.onnx", inline_bytes=io.SCRATCH_INLINE_BYTES)
        try:
            session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise CpuError(gist(error).replace(str(path), "the model")) from None
        yield CpuSession(session)


def run_on_cpu(model: ir.Model, feeds: Iterable[Feed], state: State | None = None) -> list[Feed]:
    with open_on_cpu(model) as run:
        return list(stream(run, feeds, state or {}))
