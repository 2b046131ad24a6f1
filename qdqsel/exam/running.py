"""Running a result for the exam: on the CPU, or on the HTP in the backend's process."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.artifact import Artifact
from qdqsel.adapters.buckets import Sizes
from qdqsel.errors import GateError, QdqselError
from qdqsel.exam.reference import made_names
from qdqsel.frontend import loading
from qdqsel.graph import io
from qdqsel.graph.excerpts import showing
from qdqsel.graph.values import attribute, fed_inputs, feed_type
from qdqsel.htp.ports import added_ports, usage_of
from qdqsel.htp.targets import Target
from qdqsel.runtime.backend import Backend, Question
from qdqsel.runtime.cpu import CpuError, open_on_cpu
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.runtime.ports import PortAdapter
from qdqsel.runtime.wrapping import ADAPTER, around, refusal


class LoadedResult:
    """The models of a result that claims to do the job of the user's model."""

    def __init__(self, artifact: Artifact, users: ir.Model, target: Target, options: Mapping[str, str]) -> None:
        self.artifact, self._users, self._target, self._options = artifact, users, target, options
        self._models = {sizes: loading.load(artifact.file(sizes)) for sizes in artifact.static}
        self.largest = self._models[artifact.contract.sizes[-1]]
        self.is_compiled = any(node.op_type == "EPContext" for node in self.largest.graph)
        self.placements: dict[Sizes, HtpRun] = {}  # of those that have run on the HTP
        if not artifact.contract.is_folder or (artifact.drop_ins and not artifact.contract.front):
            _check_ports(self.largest, users)

    def show(self, names: Sequence[str]) -> list[str]:
        """Make these tensors further outputs, if it has them all. Returns those that are then shown."""
        if not names or not all(made_names(model).issuperset(names) for model in self._models.values()):
            return []
        self._models = {sizes: showing(model, names) for sizes, model in self._models.items()}
        return list(names)

    def close(self) -> None:
        """Unmap its files, since Windows cannot move them otherwise."""
        for tensor in (tensor for model in self._models.values() for tensor in io.external_tensors(model)):
            tensor.release()

    @contextmanager
    def _running(self, open_model: Callable[[Sizes], AbstractContextManager[Run]]) -> Iterator[Run]:
        @functools.cache
        def opened(sizes: Sizes) -> Run:
            model, run = self._models[sizes], stack.enter_context(open_model(sizes))
            types = {value.name or "": feed_type(value) for value in fed_inputs(model.graph)}
            ports = PortAdapter(added_ports(model, self._users))
            return around([ports], lambda feed: run({name: np.asarray(feed[name], types[name]) for name in types}))

        with ExitStack() as stack:
            front = self.artifact.contract.front  # opened here, so that its random ops have the reference's seed
            yield self.artifact.runner(opened, stack.enter_context(open_on_cpu(front)) if front else None)

    @contextmanager
    def on_cpu(self) -> Iterator[Run]:
        def run(feed: Feed) -> Feed:
            try:
                return answer(feed)
            except CpuError as error:
                raise refusal(error) or GateError(f"The result does not run on the CPU: {error.cause}.") from None

        many_runs = self.artifact.contract.cache is not None
        with self._running(lambda sizes: open_on_cpu(self._models[sizes], many_runs)) as answer:
            yield run

    def on_htp(self, backend: Backend) -> AbstractContextManager[Run]:
        @contextmanager
        def session(sizes: Sizes) -> Iterator[Run]:
            def run(feed: Feed) -> Feed:
                if (found := ask(feed)).failure:
                    raise refusal(found.failure) or GateError(f"The result does not run on the HTP: {found.failure}.")
                self.placements[sizes] = self.placements.get(sizes) or _without_adapters(found, model)
                return found.outputs[0]

            model = self._models[sizes]
            options = {**usage_of(model.metadata_props).provider_options, **self._options}
            binaries = list(_binaries(model, self.artifact.file(sizes)))
            with backend.session(model, Question(self._target.soc_model, options=options, binaries=binaries)) as ask:
                yield run

        return self._running(session)


def _without_adapters(run: HtpRun, model: ir.Model) -> HtpRun:
    """Count the static model's placement alone, since the nodes around it are on the CPU by design."""
    if not any((node.name or "").startswith(ADAPTER) for node in model.graph):
        return replace(run, outputs=[])
    own = (node for node in model.graph if not (node.name or "").startswith(ADAPTER))
    on_cpu = Counter(node.op_type for node in own if run.placements.get(node.name or "") == "cpu")
    return replace(run, outputs=[], on_cpu=on_cpu)


def _check_ports(model: ir.Model, users: ir.Model) -> None:
    inputs, outputs = ({value.name for value in side} for side in (fed_inputs(users.graph), model.graph.outputs))
    for value in (value for value in fed_inputs(model.graph) if value.name not in inputs):
        raise QdqselError(f"The result has an input {value.name!r} that the model lacks. Give the --from that made it.")
    for value in (value for value in users.graph.outputs if value.name not in outputs):
        raise QdqselError(f"The result lacks the output {value.name!r}. Give the --to that made it.")


def _binaries(model: ir.Model, path: Path) -> Iterator[Path]:
    for node in model.graph:
        if node.op_type == "EPContext" and not attribute(node, "embed_mode", 1):
            if (name := attribute(node, "ep_cache_context")) and not (path.parent / Path(name).name).is_file():
                raise QdqselError(f"The binary {name} is missing. Put it beside {path}.")
            yield from [path.parent / Path(name).name] if name else []
