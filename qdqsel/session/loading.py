"""What a session loads: a result as it is, if it was verified for this chip, and otherwise the model lowered."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from qdqsel.commands.compile import cached, unchanged
from qdqsel.errors import QdqselError, public
from qdqsel.frontend import loading
from qdqsel.frontend.loading import ModelSource
from qdqsel.htp.ports import usage_of
from qdqsel.htp.targets import Target
from qdqsel.options import SessionOptions, common
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.publishing import LOWERED, model_writer, publish
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, host
from qdqsel.runtime.backend import backend_if
from qdqsel.runtime.input_limits import limits_of
from qdqsel.runtime.stamps import take_stamp

_LEAVE_IT_AS_IT_IS = {"arch", "soc", "verify", "cache", "performance_mode"}


class Loadable(NamedTuple):
    """A model for ONNX Runtime, and how it must be opened."""

    source: Path | bytes
    target: Target
    domains: Sequence[str]
    provider_options: Mapping[str, str]
    report: Report | None = None  # if it was lowered just now
    original: Path | bytes | None = None  # what it was lowered from, if that takes the same calls and has no limits
    data_folder: str | None = None  # of the original


def target_as_it_is(made_for: Target | None, options: Mapping[str, Any], shaping: Mapping[str, str]) -> Target | None:
    """The chip to run a result on, unless the options or the chip call for lowering it again."""
    asked = {name for name, value in options.items() if value is not None}
    if made_for is None or shaping or not asked <= _LEAVE_IT_AS_IT_IS:
        return None
    target = (
        host.target(options.get("arch"), options.get("soc")) if asked & {"arch", "soc"} or host.has_npu() else made_for
    )
    return target if (target.arch, target.fp16) == (made_for.arch, made_for.fp16) else None


def as_it_is(source: Path | bytes, model: onnx.ModelProto, target: Target, shaping: Mapping[str, str]) -> Loadable:
    usage = usage_of({each.key: each.value for each in model.metadata_props})
    return Loadable(source, target, [each.domain for each in model.opset_import], {**usage.provider_options, **shaping})


@public
def loadable(
    session: object,
    model: ModelSource,
    options: Mapping[str, Any],
    shaping: Mapping[str, str],
    data_folder: str | None,
    made_for: Target | None = None,
) -> Loadable:
    """Find what a session is to load. Any file that is made for it lasts as long as the session."""
    host.require_backend()
    given, path = common(options, SessionOptions), Path(model) if isinstance(model, str | os.PathLike) else None
    if path and contexts.manifest_path(path).exists():
        contexts.check_spelling(path, "Move its files, or give a relative path.")
        context = contexts.check_to_run(path, options.get("arch"), options.get("soc"))
        return Loadable(path, context.target, context.domains, shaping)
    for name in (name for name in ("bucket", "cache_length") if given.get(name)):
        raise QdqselError(
            f"Buckets and caches are made ahead of time. Pass {name}= to qdqsel.lower, and open its folder."
        )
    source = path or (model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    proto = loading.parse(source)
    stamped = take_stamp(proto, Path(data_folder) if data_folder else path and path.parent)
    target = target_as_it_is(made_for or stamped, options, shaping)
    if target and options.get("cache") is None:
        return as_it_is(source, proto, target, shaping)  # type: ignore[arg-type]
    del proto
    job = open_job(model, given | ({"arch": target.arch, "soc": target.soc_model} if target else {}), data_folder)
    job, verify = replace(job, provider_options={**job.provider_options, **shaping}), bool(options.get("verify", True))
    if (cache := options.get("cache")) is not None:
        file, report = cached(job, model, given, cache, verify and not target, unchanged if target else None)
    else:
        file = Path(tempfile.mkdtemp(prefix="qdqsel-"), "model.onnx")
        weakref.finalize(session, shutil.rmtree, file.parent, ignore_errors=True)
        with backend_if(verify) as backend:
            # Its weights are embedded if ONNX Runtime would look for them in the user's folder.
            write = model_writer(lowering(backend), backend, embed=bool(data_folder))
            report = publish(job, write, file, LOWERED if verify else None, backend, timed=False)
        del report.result["path"]
    is_plain = not (limits_of(job.original.metadata_props) or any(map(given.get, ("freeze", "from_", "to"))))
    original = (path.absolute() if path else source) if is_plain else None
    domains = list(job.original.opset_imports)
    return Loadable(file, job.settings.target, domains, job.provider_options, report, original, data_folder)  # type: ignore[arg-type]
