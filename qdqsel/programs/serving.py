"""Answering a program's calls from the NPU. Its own sessions stay as they are, and answer whatever the NPU cannot."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qdqsel.errors import QdqselError, gist, printable
from qdqsel.programs.compiled import compiled_path
from qdqsel.programs.startup.qdqsel_watching import as_array, bound, source_of, watch_bindings, wrap
from qdqsel.recordings.folders import Outcome, read_results
from qdqsel.report.wording import count
from qdqsel.runtime import provider

_SERVED = "_qdqsel_served"
_MOST_REASONS = 3
_known: dict[str, Served] = {}  # by the hash of the model's content


class Served:
    """One model's result, and a count of the calls that it answered and did not."""

    def __init__(self, folder: Path, outcome: Outcome) -> None:
        self._folder, self._outcome, self._lock = folder, outcome, threading.Lock()
        self._session: Any = None
        self.outputs: Sequence[str] = ()  # the original's, in their order
        self._obstacle = "" if outcome.result else outcome.summary
        self._on_npu, self._on_cpu, self._examples = 0, Counter[str](), dict[str, str]()

    def open(self) -> None:
        """Load the compiled result, or else the result itself."""
        from qdqsel.session import InferenceSession

        with self._lock:
            paths = (compiled_path(self._folder, self._outcome), self._folder / (self._outcome.result or ""))
            for path in paths if self._session is None and self._outcome.result else ():
                try:
                    with _stdout_on_stderr():
                        (session := InferenceSession(path)).load()
                    self._session, self._obstacle = session, ""
                    self._inputs = {each.name for each in session.get_inputs()}
                    return
                except QdqselError as error:
                    self._obstacle = error.message

    def answer(self, names: Sequence[str] | None, feed: Mapping[str, Any] | None, options: Any) -> Sequence[Any] | None:
        """The NPU's answer, or None if the original must give it."""
        try:
            results = self._session.run(names or self.outputs, self._fitted(feed), options)
        except Exception as error:  # whatever is amiss, the original either answers it or raises its own error
            text = self._obstacle or (error.message if isinstance(error, QdqselError) else gist(error))
            with self._lock:
                self._on_cpu[kind := "".join(char for char in text if char.isalpha())[:60]] += 1
                self._examples.setdefault(kind, text.split(". ")[0].rstrip("."))
            return None
        self._on_npu += 1
        return results

    def _fitted(self, feed: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
        if feed is None:
            raise QdqselError("An input is on another device")
        fitted, frozen = {name: as_array(x) for name, x in feed.items()}, self._outcome.frozen
        for name, value in frozen.items():
            if not np.array_equal(given := fitted.pop(name, None), value):
                raise QdqselError(f"The input {name!r} is {given}, and was {value} in every recorded call")
        for name in fitted.keys() - self._inputs:
            raise QdqselError(f"The input {name!r} is a constant in the result")
        return fitted

    def report(self) -> None:
        if self._on_npu or self._on_cpu:
            reasons = "; ".join(
                f"{number:,}: {self._examples[kind]}" for kind, number in self._on_cpu.most_common(_MOST_REASONS)
            )
            place = "NPU" if provider.has_npu() else "NPU's emulator"
            line = f"{count(self._on_npu, 'call')} on the {place}, {self._on_cpu.total():,} on the CPU"
            print(printable(f"qdqsel: {self._outcome.name}: {line}{f' ({reasons})' * bool(reasons)}"), file=sys.stderr)


@contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """The backend's libraries print when they are loaded, and stdout is the program's own."""
    with ExitStack() as stack:
        with suppress(OSError):  # a program without a console has neither
            stack.callback(os.close, own := os.dup(1))
            stack.callback(os.dup2, own, 1)
            os.dup2(2, 1)
        yield


def serve(folder: Path) -> None:
    """Have ONNX Runtime's sessions on this folder's models answer from the NPU."""
    if not _known:
        _wrap_sessions()
    for outcome in read_results(folder):
        _known[outcome.key] = Served(folder, outcome)
        atexit.register(_known[outcome.key].report)


def _answer(session: Any, names: Sequence[str] | None, feed: Mapping[str, Any] | None, options: Any) -> Any:
    served = vars(session).get(_SERVED)
    return served and served.answer(names, feed, options)


def _is_ours() -> bool:
    """Whether qdqsel itself is opening a session, as it does on the CPU to verify a model."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith(("qdqsel.runtime", "qdqsel.session")) for name in modules)


def _wrap_sessions() -> None:
    session_type = ort.InferenceSession

    @wrap(session_type, "__init__")
    def _open(
        plain: Any, self: Any, path_or_bytes: Any, sess_options: Any = None, providers: Any = None,
        provider_options: Any = None, **named: Any,
    ) -> None:  # fmt: skip
        try:
            served = None if _is_ours() else _known.get(source_of(path_or_bytes, sess_options).key)
        except (OSError, TypeError, ValueError):  # ONNX Runtime will say what is wrong with it
            served = None
        if served and provider.NAME in str(
            providers
        ):  # the original must be right, and on the stock provider may not be
            providers, provider_options = ["CPUExecutionProvider"], None
        plain(self, path_or_bytes, sess_options, providers, provider_options, **named)
        if served:
            served.outputs = [each.name for each in self.get_outputs()]
            served.open()
            vars(self)[_SERVED] = served

    @wrap(session_type, "run")
    def _run(plain: Any, self: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        results = _answer(self, output_names, input_feed, run_options)
        return results or plain(self, output_names, input_feed, run_options)

    @wrap(session_type, "run_with_ort_values")
    def _values(plain: Any, self: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        if results := _answer(self, output_names, input_dict_ort_values, run_options):
            return list(map(ort.OrtValue.ortvalue_from_numpy, results))
        return plain(self, output_names, input_dict_ort_values, run_options)

    @wrap(session_type, "run_async")
    def _later(
        plain: Any,
        self: Any,
        output_names: Any,
        input_feed: Any,
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        def answer() -> None:
            try:
                results, error = self.run(output_names, input_feed, run_options), ""
            except Exception as raised:  # ONNX Runtime hands its errors to the callback
                results, error = [], str(raised)
            callback(results, user_data, error)

        if _SERVED not in vars(self):
            return plain(self, output_names, input_feed, callback, user_data, run_options)
        return threading.Thread(target=answer).start()

    @wrap(session_type, "run_with_iobinding")
    def _bound(plain: Any, self: Any, iobinding: Any, run_options: Any = None) -> None:
        outputs = dict(bound(iobinding).outputs) if _SERVED in vars(self) else {}
        results = dict(
            zip(outputs, (outputs and _answer(self, list(outputs), bound(iobinding).feed(), run_options)) or ())
        )
        fits = results and all(
            buffer is None or buffer().shape == results[name].shape for name, buffer in outputs.items()
        )
        for name, buffer in outputs.items():
            if buffer is None:  # it holds the last call's answer, whose shape need not be this one's
                iobinding.bind_ortvalue_output(
                    name, ort.OrtValue.ortvalue_from_numpy(results[name])
                ) if fits else iobinding.bind_output(name)
            elif fits:
                buffer()[...] = results[name]
        bound(iobinding).outputs.update(outputs)
        if not fits:
            plain(self, iobinding, run_options)

    watch_bindings()
