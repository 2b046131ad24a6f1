"""ONNX Runtime sessions that lower their model on the way in."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Unpack

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from qdqsel.adapters.artifact import Artifact
from qdqsel.adapters.buckets import Sizes
from qdqsel.adapters.contract import NodeArg
from qdqsel.errors import QdqselError, gist, public, unknown
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource, parse
from qdqsel.htp.ports import convertible, usage_of
from qdqsel.options import SessionOptions, common
from qdqsel.pipeline.settings import read_settings
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, host, provider
from qdqsel.runtime.backend import try_tiny_model
from qdqsel.runtime.cpu import quiet_options
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.ports import Conversions, PortAdapter, already_channels_last
from qdqsel.runtime.wrapping import refusal
from qdqsel.session.guards import GuardedSession, guard
from qdqsel.session.loading import Loadable, as_it_is, loadable, target_as_it_is
from qdqsel.session.options import (
    PREFIX,
    as_text,
    config_entry,
    provider_keys,
    quieten,
    requested_options,
    shaping_options,
)

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_NO_CPU_NODES = "session.disable_cpu_ep_fallback"
_plain_init = ort.InferenceSession.__init__


@public
def register(session_options: ort.SessionOptions, **options: Unpack[SessionOptions]) -> None:
    """Add the QNN provider to session options, and have every session that uses them lower its model first.

    Args:
        session_options: Changed in place.
        **options: Those of `SessionOptions`. They travel as text, so `data` must be a path.

    Raises:
        QdqselError: An option is wrong, or the provider is not installed.
    """
    host.require_backend()
    target = read_settings(common(options, SessionOptions)).target
    keys = {PREFIX + name: as_text(name, value) for name, value in options.items() if value is not None}
    keys |= provider.performance_options(options.get("performance_mode"))
    provider.add_to(session_options, target.soc_model, keys | {f"{PREFIX}arch": target.arch})
    quieten(session_options)
    install()


def install() -> None:
    """Wrap onnxruntime.InferenceSession, once. It acts only on sessions whose QNN options hold a `qdqsel_*` key."""
    wrapped = ort.InferenceSession.__init__
    if hasattr(wrapped, "qdqsel_hook"):
        return

    @functools.wraps(wrapped)
    def hook(
        self: Any, path_or_bytes: Any, sess_options: Any = None, providers: Any = None, provider_options: Any = None,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        if not (options := requested_options(sess_options, providers, provider_options)):
            return wrapped(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)
        sess_options = sess_options or ort.SessionOptions()
        shaping = shaping_options(sess_options, providers, provider_options)
        found = loadable(self, path_or_bytes, options, shaping, config_entry(sess_options, _DATA_FOLDER))
        with _opening(self, found, sess_options):
            # Or a failure on the HTP is silently retried on the CPU.
            wrapped(self, found.source, sess_options, providers, provider_options, **{"enable_fallback": 0} | kwargs)
        return guard(self, _original(found))

    hook.qdqsel_hook = True  # type: ignore[attr-defined]
    ort.InferenceSession.__init__ = hook


class InferenceSession(GuardedSession):
    """An ONNX Runtime session on the HTP, which lowers its model first and needs no hook.

    Args:
        model: A path, bytes or a `ModelProto`; or the path of a compiled model or of a folder that qdqsel wrote.
        sess_options: ONNX Runtime's own.
        provider_options: For the QNN provider.
        **options: Those of `SessionOptions`.

    Raises:
        QdqselError: The model or an option is wrong, or a compiled file is damaged or for another chip.
        GateError: The lowered model could not be shown right.
    """

    qdqsel_report: Report | None  # None if a result was opened as it is, and so nothing was lowered

    def __new__(  # spelled out, since help() shows this signature
        cls,
        model: ModelSource,
        sess_options: ort.SessionOptions | None = None,
        *,
        provider_options: Mapping[str, str] | None = None,
        **options: Unpack[SessionOptions],
    ) -> InferenceSession:
        if cls is InferenceSession and isinstance(model, str | os.PathLike) and Path(model).is_dir():
            return super().__new__(_FolderSession)
        return super().__new__(cls)

    def __init__(
        self,
        model: ModelSource,
        sess_options: ort.SessionOptions | None = None,
        *,
        provider_options: Mapping[str, str] | None = None,
        **options: Unpack[SessionOptions],
    ) -> None:
        sess_options = sess_options or ort.SessionOptions()
        options, extra = {**requested_options(sess_options), **options}, dict(provider_options or {})  # type: ignore[typeddict-item]
        shaping = shaping_options(sess_options, [provider.NAME], [extra])
        found = loadable(self, model, options, shaping, config_entry(sess_options, _DATA_FOLDER))
        self._load(found, sess_options, provider.performance_options(options.get("performance_mode")) | extra)

    def _load(self, found: Loadable, sess_options: ort.SessionOptions, extra: Mapping[str, str]) -> None:
        quieten(sess_options)
        if not sess_options.has_providers():
            provider.add_to(sess_options, found.target.soc_model, {**found.provider_options, **extra})
        try:
            with _opening(self, found, sess_options):
                _plain_init(self, found.source, sess_options, enable_fallback=0)
        except QdqselError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise QdqselError(
                f"The provider cannot load the model: {gist(error)}. Run `qdqsel audit` on it."
            ) from error
        self.open_original = _original(found)
        self._ports = PortAdapter(usage_of(self.get_modelmeta().custom_metadata_map).io)

    def run(self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None) -> Sequence[Any]:
        """Run as ONNX Runtime does. Integer or channels-last ports also take floats, and floats are then returned."""
        if not (ports := self._ports.ports):
            return super().run(output_names, input_feed, run_options)
        feed = {name: np.asarray(x) for name, x in input_feed.items()}
        for name in already_channels_last(feed, ports, {each.name: each.shape for each in self.get_inputs()}):
            feed[name] = np.moveaxis(feed[name], -1, 1)
        results = self._run_through_ports(output_names, feed, run_options)
        if any("scale" in ports.get(name, {}) and x.dtype.kind != "f" for name, x in feed.items()):
            return results
        names = output_names or [each.name for each in self.get_outputs()]
        return list(self._ports.left({}, {}, dict(zip(names, results))).values())

    def load(self) -> None:
        """Load now what the first call would. A session on a folder loads its smallest model."""

    def _run_through_ports(self, output_names: Sequence[str] | None, feed: Feed, run_options: Any) -> Sequence[Any]:
        return super().run(output_names, self._entered(feed) if self._ports.ports else feed, run_options)

    def _entered(self, feed: Feed) -> Feed:
        self._check(feed.__getitem__, feed)  # once they are integers, nothing shows that they were cut off
        return self._ports.entered(feed)


class _FolderSession(InferenceSession):
    """A session on a folder. Each of its models is loaded when it is first needed."""

    def __init__(
        self,
        model: StrPath,
        sess_options: ort.SessionOptions | None = None,
        *,
        provider_options: Mapping[str, str] | None = None,
        **options: Unpack[SessionOptions],
    ) -> None:
        host.require_backend()
        common(options, SessionOptions)
        artifact, self.qdqsel_report = Artifact.open(Path(model).absolute()), None  # the working directory may change
        self._options, self._extra = options, dict(provider_options or {})
        self._sess_options, self._shaping = sess_options, shaping_options(sess_options, [provider.NAME], [self._extra])
        self._extra |= provider.performance_options(options.get("performance_mode"))
        self._target = artifact.target(options.get("arch"), options.get("soc"))
        options |= {"arch": self._target.arch, "soc": self._target.soc_model}
        if cache := options.get("cache"):
            options["cache"] = Path(cache).absolute()
        is_compiled = contexts.manifest_path(artifact.largest).exists()
        if is_compiled:
            contexts.check_spelling(artifact.largest, "Move the folder.")
        as_written = is_compiled or (target_as_it_is(artifact.made_for, options, self._shaping) and not cache)
        takes_cpu_nodes = not (sess_options and config_entry(sess_options, _NO_CPU_NODES) == "1")
        self._artifact = artifact if as_written and takes_cpu_nodes else replace(artifact, drop_ins={})
        self._loading, self.loaded_buckets = threading.Lock(), dict[Sizes, InferenceSession]()
        self._conversions = dict[Sizes, Conversions]()

    def _session(self, sizes: Sizes) -> InferenceSession:
        with self._loading:
            if sizes not in self.loaded_buckets:
                artifact, session = self._artifact, super().__new__(InferenceSession, b"")
                artifact.check_unchanged(sizes)
                if (file := artifact.file(sizes)) in artifact.drop_ins.values():
                    found = as_it_is(file, parse(file), self._target, self._shaping)
                else:
                    found = loadable(session, file, self._options, self._shaping, None, artifact.made_for)
                session._load(found, self._sess_options or ort.SessionOptions(), self._extra)
                ported = convertible(session._ports.ports, artifact.contract.unchanging)
                self._conversions[sizes], self.loaded_buckets[sizes] = Conversions(ported, session._entered), session
        return self.loaded_buckets[sizes]

    def run(self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None) -> Sequence[Any]:
        def open_file(sizes: Sizes) -> Run:
            session = self._session(sizes)
            return lambda feed: _answer(session, run_options, self._conversions[sizes](feed))

        known = [port.name for port in self.get_outputs()]
        for name in (name for name in output_names or () if name not in known):
            raise unknown("output", name, known)
        results = self._artifact.runner(open_file)(
            {port.name: _checked(port, input_feed) for port in self.get_inputs()}
        )
        return [results[name] for name in output_names or known]

    def load(self) -> None:
        self._session(self._artifact.contract.sizes[0])

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise QdqselError("A session on a folder offers `run`. For more, open one of its .onnx files.")

    def get_inputs(self) -> list[NodeArg]:
        return list(self._artifact.contract.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._artifact.contract.outputs)

    def get_providers(self) -> list[str]:
        return [provider.NAME, "CPUExecutionProvider"]

    run_async = run_with_ort_values = run_with_iobinding = run_with_ortvaluevector = _refuse
    _sess = property(_refuse)  # ONNX Runtime's other methods all go through this


def _answer(session: InferenceSession, run_options: Any, feed: Feed) -> Feed:
    """Run one model of a folder, on a feed as the user's own model takes it."""
    given, ports = {each.name: feed[each.name] for each in session.get_inputs()}, session._ports
    try:
        results = session._run_through_ports(None, given, run_options)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if isinstance(error, InvalidArgument) or refusal(error):
            raise refusal(error) or QdqselError(f"The input does not fit: {gist(error)}") from None
        raise
    return ports.left({}, {}, dict(zip((each.name for each in session.get_outputs()), results)))


def _checked(port: NodeArg, feed: Mapping[str, Any]) -> np.ndarray:
    if port.name not in feed:
        raise QdqselError(f"The input {port.name!r} is missing. Add it to the feed.")
    given = feed[port.name]  # ONNX Runtime takes a list as numbers of the input's type
    dtype = ir.DataType[port.type[len("tensor(") : -1].upper()].numpy() if isinstance(given, list) else None
    array = np.asarray(given, dtype)
    fixed = all(size == real for size, real in zip(port.shape, array.shape) if isinstance(size, int))
    if array.ndim != len(port.shape) or not fixed:
        raise QdqselError(f"The input {port.name!r} has the shape {list(array.shape)}. Give it {port.shape}.")
    if "float" in port.type and array.dtype.kind != "f":  # a bucket with --io integer would take it, and pad it wrongly
        raise QdqselError(f"The input {port.name!r} holds {array.dtype} values. Give floats.")
    return array


@contextmanager
def _opening(session: Any, found: Loadable, session_options: ort.SessionOptions) -> Iterator[None]:
    """Set a session's options for a model. If nothing gets onto the HTP since its backend does not start, say so."""
    session.qdqsel_report = found.report
    provider.add_custom_ops(session_options, found.domains)
    entries = {f"ep.{provider.NAME.lower()}.{key}": text for key, text in found.provider_options.items()}
    for key, text in (entries | {provider.RECORD_PLACEMENT: "1"}).items():
        if config_entry(session_options, key) != text:
            session_options.add_session_config_entry(key, text)
    started = False
    try:
        yield
        started = any(each.ep_name == provider.NAME for each in session.get_provider_graph_assignment_info())
    finally:
        if not started:
            try_tiny_model(None, options=provider_keys(("backend_path", "backend_type"), session_options, None, None))


def _original(found: Loadable) -> Callable[[], ort.InferenceSession] | None:
    def on_the_cpu() -> ort.InferenceSession:
        options = quiet_options(found.domains)
        if found.data_folder:
            options.add_session_config_entry(_DATA_FOLDER, found.data_folder)
        return ort.InferenceSession(found.original, options, ["CPUExecutionProvider"])

    return None if found.original is None else on_the_cpu
