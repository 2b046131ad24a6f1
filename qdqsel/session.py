"""ONNX Runtime sessions that lower their model on the way in."""

from __future__ import annotations

import functools
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import onnxruntime as ort

from qdqsel.compiling import cached
from qdqsel.errors import QdqselError, gist, public
from qdqsel.files import StrPath
from qdqsel.frontend import loading
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph import io
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.htp.ports import usage_of
from qdqsel.htp.targets import Target
from qdqsel.lengths.buckets import Sizes
from qdqsel.lengths.cache_folders import FIRST_FILE, STEP_FILE, is_cache_folder, open_cache_folder
from qdqsel.lengths.folders import check_unchanged, model_file, open_bucket_folder
from qdqsel.lengths.runner import BucketRunner, CacheRunner
from qdqsel.options import SessionOptions, common, flags_of
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.delivery import finish_report
from qdqsel.pipeline.examining import LOWERED, pass_exam
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.settings import read_settings
from qdqsel.pipeline.tails import made_whole
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, host, provider
from qdqsel.runtime.backend import backend_if, try_tiny_model
from qdqsel.runtime.ports import dequantized, laid_out, quantized, to_lay_out

_PREFIX = "qdqsel_"
_FLAGS = flags_of(SessionOptions)
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The provider's options that change what it builds or computes. The gates must run under the same.
_SHAPING = (
    "enable_block_quant_weight_optimization", "enable_htp_fp16_precision", "htp_arch", "htp_bf16_enable",
    "htp_graph_finalization_optimization_mode", "offload_graph_io_quantization", "op_affinity", "soc_model", "vtcm_mb",
)  # fmt: skip
_ERRORS_ONLY = 3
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
    settings, speed = (
        read_settings(common(options, SessionOptions)),
        provider.performance_options(options.get("performance_mode")),
    )
    keys = {_PREFIX + name: _as_text(name, value) for name, value in options.items() if value is not None}
    provider.add_to(
        session_options, settings.target.soc_model, {**keys, **speed, f"{_PREFIX}arch": settings.target.arch}
    )
    _quieten(session_options)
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
        options = _requested(sess_options, providers, provider_options)
        if options:
            sess_options = sess_options or ort.SessionOptions()
            path_or_bytes = _lowered(
                self, path_or_bytes, sess_options, options, _for_provider(sess_options, providers, provider_options)
            )
            kwargs.setdefault("enable_fallback", 0)  # or a failure on the HTP is silently retried on the CPU
        with _backend_started(self, sess_options) if options else nullcontext():
            wrapped(self, path_or_bytes, sess_options, providers, provider_options, **kwargs)
        if options and self.get_outputs()[-1].name == TRIP_LIMIT_HIT:
            self.run = functools.partial(_run_within_trips, self)

    hook.qdqsel_hook = True  # type: ignore[attr-defined]
    ort.InferenceSession.__init__ = hook


class InferenceSession(ort.InferenceSession):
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

    qdqsel_report: Report | None  # None if a compiled context was loaded, and so nothing was lowered

    def __new__(  # spelled out, since help() shows this signature
        cls,
        model: ModelSource,
        sess_options: ort.SessionOptions | None = None,
        *,
        provider_options: Mapping[str, str] | None = None,
        **options: Unpack[SessionOptions],
    ) -> InferenceSession:
        if cls is InferenceSession and isinstance(model, str | os.PathLike) and Path(model).is_dir():
            return super().__new__(_CacheSession if is_cache_folder(Path(model)) else _BucketSession)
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
        source = _lowered(
            self,
            model,
            sess_options,
            {**_requested(sess_options), **options},
            _for_provider(sess_options) | dict(provider_options or {}),
        )
        self._load(source, sess_options, provider_options or {})

    def _load(self, source: Path, sess_options: ort.SessionOptions, provider_options: Mapping[str, str]) -> None:
        _quieten(sess_options)
        if not sess_options.has_providers():
            provider.add_to(sess_options, None, {**self._qdqsel_options, **provider_options})
        try:
            with _backend_started(self, sess_options):
                _plain_init(self, source, sess_options, enable_fallback=0)
        except QdqselError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise QdqselError(
                f"The provider cannot load the model: {gist(error)}. Run `qdqsel audit` on it."
            ) from error
        self._qdqsel_ports = usage_of(self.get_modelmeta().custom_metadata_map).io

    def run(self, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None) -> Sequence[Any]:
        """Run as ONNX Runtime does. Integer or channels-last ports also take floats, and floats are then returned."""
        if not (ports := self._qdqsel_ports):
            return _run_within_trips(self, output_names, input_feed, run_options)
        images = to_lay_out(input_feed, ports, {each.name: each.shape for each in self.get_inputs()})
        results = _run_within_trips(self, output_names, quantized(laid_out(input_feed, images), ports), run_options)
        if any("scale" in ports.get(name, {}) and np.asarray(x).dtype.kind != "f" for name, x in input_feed.items()):
            return results
        names = output_names or [each.name for each in self.get_outputs()]
        return list(dequantized(dict(zip(names, results)), ports).values())


class _BucketSession(BucketRunner, InferenceSession):
    """A session on a folder that --bucket wrote."""

    def __init__(
        self,
        model: StrPath,
        sess_options: ort.SessionOptions | None = None,
        *,
        provider_options: Mapping[str, str] | None = None,
        **options: Unpack[SessionOptions],
    ) -> None:
        host.require_backend()
        place = Path(model).absolute()  # buckets are loaded later, perhaps from another working directory
        folder, self.qdqsel_report = open_bucket_folder(place), None
        open_file = _opener(folder.target, sess_options, provider_options, options)

        def load(sizes: Sizes) -> InferenceSession:
            check_unchanged(place, folder, sizes)
            return open_file(place / model_file(sizes))

        BucketRunner.__init__(self, folder, load)


class _CacheSession(CacheRunner, InferenceSession):
    """A session on a folder that --cache-length wrote."""

    def __init__(
        self,
        model: StrPath,
        sess_options: ort.SessionOptions | None = None,
        *,
        provider_options: Mapping[str, str] | None = None,
        **options: Unpack[SessionOptions],
    ) -> None:
        host.require_backend()
        place, self.qdqsel_report = Path(model), None
        folder = open_cache_folder(place)
        if (place / STEP_FILE).exists():
            step = _opener(folder.target, sess_options, provider_options, options)(place / STEP_FILE)
        else:
            step = _BucketSession(place, sess_options, provider_options=provider_options, **options)
        first = (place / FIRST_FILE).exists() and ort.InferenceSession(
            place / FIRST_FILE, providers=["CPUExecutionProvider"]
        )
        CacheRunner.__init__(self, folder, step, first or None)


def _opener(
    made_for: Target,
    sess_options: ort.SessionOptions | None,
    provider_options: Mapping[str, str] | None,
    options: SessionOptions,
) -> Callable[[Path], InferenceSession]:
    """What opens a folder's models: as they are, unless the options or the chip call for lowering them again."""
    if cache := options.get("cache"):
        options["cache"] = Path(cache).absolute()
    extra = provider.performance_options(options.pop("performance_mode", None)) | dict(provider_options or {})
    if not {"arch", "soc"} & options.keys() and not host.has_npu():
        options.update({"arch": made_for.arch, "soc": made_for.soc_model})
    target = read_settings(common(options, SessionOptions)).target
    alike = (target.arch, target.fp16) == (made_for.arch, made_for.fp16)
    changed = options.keys() - {"arch", "soc"} or _for_provider(sess_options) or extra.keys() & _SHAPING

    def open_file(path: Path) -> InferenceSession:
        if alike and not changed and not contexts.manifest_path(path).exists():
            return _as_it_is(path, target, sess_options or ort.SessionOptions(), extra)
        return InferenceSession(path, sess_options, provider_options=extra, **options)

    return open_file


def _as_it_is(
    path: Path, target: Target, sess_options: ort.SessionOptions, extra: Mapping[str, str]
) -> InferenceSession:
    """A session on a model that was lowered for this very target, and is known to be whole."""
    session, model = InferenceSession.__new__(InferenceSession, path), loading.parse(path)
    usage = usage_of({each.key: each.value for each in model.metadata_props})
    session.qdqsel_report, session._qdqsel_options = (
        None,
        provider.plain_options(target.soc_model, usage.provider_options),
    )
    provider.add_custom_ops(sess_options, [each.domain for each in model.opset_import])
    session._load(path, sess_options, extra)
    return session


@contextmanager
def _backend_started(session: ort.InferenceSession, session_options: ort.SessionOptions) -> Iterator[None]:
    """Raise the cause if a session that is made inside gets nothing onto the HTP because its backend does not start."""
    if _config(session_options, provider.RECORD_PLACEMENT) != "1":
        session_options.add_session_config_entry(provider.RECORD_PLACEMENT, "1")
    started = False
    try:
        yield
        started = any(each.ep_name == provider.NAME for each in session.get_provider_graph_assignment_info())
    finally:
        if not started:
            try_tiny_model(None, options=_given(("backend_path", "backend_type"), session_options, None, None))


def _quieten(session_options: ort.SessionOptions) -> None:
    """Hide the provider's routine warnings. A level that the user has set stands."""
    if session_options.log_severity_level < 0:
        session_options.log_severity_level = _ERRORS_ONLY


def _is_json(name: str) -> bool:
    return name in _FLAGS and _FLAGS[name].kind not in (str, Path)


def _as_text(name: str, value: Any) -> str:
    if _is_json(name):
        return json.dumps(value, default=lambda array: np.asarray(array).tolist())
    if not isinstance(value, str | int | float | os.PathLike):
        raise QdqselError(f"Provider options are text, so {name} must be a path. qdqsel.InferenceSession takes arrays.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _from_text(name: str, text: Any) -> Any:
    try:
        return json.loads(text) if _is_json(name) and isinstance(text, str) else text
    except json.JSONDecodeError:
        if _FLAGS[name].kind is list:
            return text
        raise QdqselError(f"The option {_PREFIX}{name} must be JSON, not {text!r}.") from None


def _config(session_options: ort.SessionOptions, key: str) -> str | None:
    try:
        return session_options.get_session_config_entry(key)
    except RuntimeError:
        return None


def _given(keys: Iterable[str], session_options: Any, providers: Any, provider_options: Any) -> dict[str, Any]:
    """These keys and any others, from either of the ways in which ONNX Runtime takes a provider's options."""
    found: dict[str, Any] = {}
    for key in keys if session_options is not None else ():
        if (text := _config(session_options, f"ep.{provider.NAME.lower()}.{key}")) is not None:
            found[key] = text
    pairs = [
        *(each for each in providers or () if isinstance(each, tuple)),
        *zip(providers or (), provider_options or ()),
    ]
    for name, given in pairs:
        found |= given if name == provider.NAME else {}
    return found


def _requested(session_options: Any, providers: Any = None, provider_options: Any = None) -> dict[str, Any]:
    """The `qdqsel_*` keys."""
    keys = [_PREFIX + name for name in _FLAGS]
    found = _given(keys, session_options, providers, provider_options)
    ours = {key.removeprefix(_PREFIX): text for key, text in found.items() if key.startswith(_PREFIX)}
    return {name: _from_text(name, text) for name, text in ours.items()}


def _for_provider(session_options: Any, providers: Any = None, provider_options: Any = None) -> dict[str, str]:
    found = _given(_SHAPING, session_options, providers, provider_options)
    return {key: str(text) for key, text in found.items() if key in _SHAPING}


@public
def _lowered(
    session: Any,
    model: ModelSource,
    session_options: ort.SessionOptions,
    options: Mapping[str, Any],
    provider_options: Mapping[str, str],
) -> Path:
    """The file that the session should load instead. It lasts as long as the session."""
    host.require_backend()
    speed = provider.performance_options(options.get("performance_mode"))
    given, verify, data_folder = (
        common(options, SessionOptions),
        bool(options.get("verify", True)),
        _config(session_options, _DATA_FOLDER),
    )
    if isinstance(model, str | os.PathLike) and contexts.manifest_path(Path(model)).exists():
        contexts.check_spelling(Path(model), "Move its files, or give a relative path.")
        target, domains = contexts.check_to_run(Path(model), options.get("arch"), options.get("soc"))
        path, report = Path(model), None
    else:
        for name in (name for name in ("bucket", "cache_length") if given.get(name)):
            raise QdqselError(
                f"Buckets and caches are made ahead of time. Pass {name}= to qdqsel.lower, and open its folder."
            )
        job = open_job(model, given, data_folder)
        job = replace(job, provider_options={**job.provider_options, **provider_options})
        for key in job.provider_options.keys() - provider_options.keys() if session_options.has_providers() else ():
            session_options.add_session_config_entry(f"ep.{provider.NAME.lower()}.{key}", job.provider_options[key])
        provider_options = job.provider_options
        target, domains = job.settings.target, list(job.original.opset_imports)
        if options.get("cache") is not None:
            path, report = cached(job, model, given, options["cache"], verify)
        else:
            folder = tempfile.mkdtemp(prefix="qdqsel-")
            weakref.finalize(session, shutil.rmtree, folder, ignore_errors=True)
            path = Path(folder, "model.onnx")
            report = _write_lowered(job, path, verify, embed=bool(data_folder))
    provider.add_custom_ops(session_options, domains)
    session.qdqsel_report, session._qdqsel_options = (
        report,
        provider.plain_options(target.soc_model, {**speed, **provider_options}),
    )
    return path


def _write_lowered(job: Job, path: Path, verify: bool, embed: bool) -> Report:
    """Lower a model to a file. It must `embed` its weights if ONNX Runtime would look for them in the user's folder."""
    with backend_if(verify) as backend:
        lowered = made_whole(job, lowering(backend), backend)
        report = finish_report(job, lowered)
        io.write(lowered.shipped, path, embed=embed)
        if backend:
            pass_exam(job, lowered, path, backend, LOWERED)
    return report


def _run_within_trips(
    session: ort.InferenceSession, output_names: Sequence[str] | None, input_feed: Any, run_options: Any = None
) -> Sequence[Any]:
    """Run a session, and refuse the answer if a loop was cut short."""
    run: Callable[..., Sequence[Any]] = ort.InferenceSession.run
    if session.get_outputs()[-1].name != TRIP_LIMIT_HIT:
        return run(session, output_names, input_feed, run_options)
    results = run(session, [*output_names, TRIP_LIMIT_HIT] if output_names else None, input_feed, run_options)
    if results[-1]:
        raise QdqselError("A loop was cut short on this input, so the result is wrong. Raise max_trips.")
    return results[:-1] if output_names else results
