"""Keeping each model that a program opens, and a bounded, varied choice of its calls. It needs only NumPy.

Each call is written when it is chosen, since a child process may end without a word. docs/programs.md has the format.
"""

from __future__ import annotations

import atexit
import itertools
import json
import os
import re
import shutil
import sys
import threading
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from .qdqsel_watching import Source, as_array, bound, source_of, watch_bindings, wrap

_SMALL_BYTES, _STRETCH, _MOST_SMALL = 1 << 16, 64, 512  # small calls may be a stream, and are kept in stretches
_BUDGET_BYTES, _FEWEST, _MOST = 256 << 20, 32, 64  # of larger calls
_MOST_SHAPES = 64
_FURTHER = 1.1  # times the last extreme, for a call to take its place
_STATE_CALLS = 64  # in which inputs are compared with the outputs before them


def _private(path: Path, flags: int = os.O_WRONLY | os.O_CREAT | os.O_TRUNC) -> Any:
    return open(os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600), "wb")


def _write(path: Path, write: Callable[[Any], object]) -> None:
    with _private(draft := path.with_name(f".{path.name}.{os.getpid()}")) as file:
        write(file)
    draft.replace(path)


def _copy(source: Path | bytes, path: Path) -> None:
    def write(file: Any) -> None:
        if isinstance(source, bytes):
            file.write(source)
        else:
            with source.open("rb") as content:
                shutil.copyfileobj(content, file)

    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _write(path, write)


def _model_folder(root: Path, source: Source) -> Path:
    """The model's folder, with the model in it. One that was recorded before keeps its name."""
    name = re.sub(r"[^A-Za-z0-9_.]+", "_", source.model.stem).strip("._")[:40] if isinstance(source.model, Path) else ""
    folder = next(root.glob(f"*-{source.key[:12]}"), root / f"{name or 'model'}-{source.key[:12]}")
    folder.mkdir(0o700, exist_ok=True)
    if not (folder / "model.json").exists():
        file = next(each for n in itertools.count() if (each := f"{'_' * n}model.onnx") not in source.data)
        for location, content in {**source.data, file: source.model}.items():
            _copy(content, folder / ".model" / location)
        _copy(json.dumps({"key": source.key, "file": f".model/{file}"}).encode(), folder / "model.json")
    return folder


class _Calls:
    """The calls of one model in one process."""

    def __init__(self, model: Path) -> None:
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (folder := model / f"run-{number}").mkdir(0o700)
                break
        self._folder, self._lock, self._process = folder, threading.Lock(), os.getpid()
        self._count, self._every, self._stretch = 0, 1, 0
        self._kept: dict[object, int] = {}  # for each reason to keep a call, its number
        self._shapes, self._extremes = Counter[object](), dict[object, float]()
        self._last: Mapping[str, Any] = {}
        self._links, self._compared = Counter[tuple[str, str]](), 0
        atexit.register(self._summarise)

    def add(self, feed: Mapping[str, np.ndarray], outputs: Mapping[str, Any]) -> None:
        with self._lock:
            number, self._count = self._count, self._count + 1
            self._note_links(feed, outputs)
            if reasons := [*self._as_regular(number, feed), *self._as_unusual(feed)]:
                _write(self._folder / f"{number}.npz", lambda file: _save(file, feed))
                displaced = [self._kept.get(reason) for reason in reasons]
                self._kept |= dict.fromkeys(reasons, number)
                self._forget(displaced)
            if self._count.bit_count() == 1:
                self._summarise()

    def _as_regular(self, number: int, feed: Mapping[str, np.ndarray]) -> list[object]:
        """Keep every nth stretch. When there are too many, drop every other, so that they spread over the whole run."""
        size = sum(x.nbytes for x in feed.values())
        self._stretch = self._stretch or (_STRETCH if size < _SMALL_BYTES else 1)
        if number // self._stretch % self._every:
            return []
        most = _MOST_SMALL if size < _SMALL_BYTES else min(max(_BUDGET_BYTES // size, _FEWEST), _MOST)
        if number // self._every >= most + self._stretch:
            self._every *= 2
            dropped = [each for each in self._kept if isinstance(each, int) and each // self._stretch % self._every]
            self._forget([self._kept.pop(each) for each in dropped])
        return [] if number // self._stretch % self._every else [number]

    def _as_unusual(self, feed: Mapping[str, np.ndarray]) -> list[object]:
        """Keep each new shape, and the calls with the longest axes and the furthest values."""
        shapes = tuple(x.shape for x in feed.values())
        reasons: list[object] = [shapes] if shapes not in self._shapes and len(self._shapes) < _MOST_SHAPES else []
        sizes = (
            {}
            if shapes in self._shapes
            else {(name, axis): n for name, x in feed.items() for axis, n in enumerate(x.shape)}
        )
        self._shapes[shapes] += 1
        found: dict[Any, float] = {key: size for key, size in sizes.items() if size > self._extremes.get(key, -1)}
        for name, x in feed.items():
            if x.size and x.dtype.kind in "biuf":
                for key, value in (((name, "high"), float(x.max())), ((name, "low"), -float(x.min()))):
                    last = self._extremes.get(key)
                    if last is None or value > last + (_FURTHER - 1) * abs(last) * (x.size > 1):
                        found[key] = value
        self._extremes |= found
        return [*reasons, *found]

    def _forget(self, numbers: Sequence[int | None]) -> None:
        for number in set(numbers) - {None, *self._kept.values()}:
            (self._folder / f"{number}.npz").unlink(missing_ok=True)

    def _note_links(self, feed: Mapping[str, np.ndarray], outputs: Mapping[str, Any]) -> None:
        """Count the inputs that are an output of the call before, and that the call then changes."""
        if self._compared >= _STATE_CALLS:
            self._last = {}
            return
        self._compared += bool(self._last)
        for (name, x), (source, y) in itertools.product(feed.items(), self._last.items()):
            if x.shape == y.shape and np.array_equal(x, y) and not np.array_equal(x, outputs.get(source, x)):
                self._links[name, source] += 1
        self._last = {name: y.copy() for name, y in outputs.items() if isinstance(y, np.ndarray)}

    def _summarise(self) -> None:
        state = {
            name: source for (name, source), count in reversed(self._links.most_common()) if 2 * count > self._compared
        }
        summary = {"calls": self._count, "shapes": len(self._shapes), "state": state}
        with suppress(OSError):  # the folder may be gone by the time that a daemon ends
            _copy(json.dumps(summary).encode(), self._folder / "calls.json") if os.getpid() == self._process else None


def _save(file: Any, feed: Mapping[str, np.ndarray]) -> None:
    """Write arrays as an .npz file. numpy.savez cannot take every name."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, x in feed.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, x.astype(str) if x.dtype == object else x, allow_pickle=False)


def record_into(root: Path) -> None:
    """Wrap ONNX Runtime's sessions. A failure to record never stops the program."""
    runs: dict[tuple[Path, int], _Calls] = {}

    def give_up(session: Any, error: Exception) -> None:
        vars(session)["_qdqsel_folder"] = None
        print(f"qdqsel: a model is not recorded: {error}", file=sys.stderr)

    def note(session: Any, feed: Mapping[str, Any] | None, names: Sequence[str] | None, results: Sequence[Any]) -> None:
        if not (feed and (folder := vars(session).get("_qdqsel_folder"))):
            return
        try:
            arrays = {name: np.asarray(as_array(feed[name])) for name in sorted(feed)}
            if (key := (folder, os.getpid())) not in runs:
                runs[key] = _Calls(folder)
            names = names or (each.name for each in session.get_outputs()) if results else ()  # type: ignore[assignment]
            runs[key].add(arrays, dict(zip(names or (), results)))
        except (OSError, ValueError, RuntimeError) as error:
            give_up(session, error)

    @wrap(ort.InferenceSession, "__init__")
    def _open(plain: Any, self: Any, path_or_bytes: Any, sess_options: Any = None, *others: Any, **named: Any) -> None:
        plain(self, path_or_bytes, sess_options, *others, **named)
        try:
            vars(self)["_qdqsel_folder"] = _model_folder(root, source_of(path_or_bytes, sess_options))
        except (OSError, TypeError) as error:
            give_up(self, error)

    @wrap(ort.InferenceSession, "run")
    def _run(plain: Any, self: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        note(self, input_feed, output_names, results := plain(self, output_names, input_feed, run_options))
        return results

    @wrap(ort.InferenceSession, "run_with_ort_values")
    def _values(plain: Any, self: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        results = plain(self, output_names, input_dict_ort_values, run_options)
        note(
            self, input_dict_ort_values, output_names, [each.numpy() if each.is_tensor() else None for each in results]
        )
        return results

    @wrap(ort.InferenceSession, "run_async")
    def _later(plain: Any, self: Any, output_names: Any, input_feed: Any, *others: Any, **named: Any) -> Any:
        started = plain(self, output_names, input_feed, *others, **named)
        note(self, input_feed, None, ())
        return started

    @wrap(ort.InferenceSession, "run_with_iobinding")
    def _bound(plain: Any, self: Any, iobinding: Any, run_options: Any = None) -> None:
        feed = {name: x.copy() for name, x in (bound(iobinding).feed() or {}).items()}  # an output may share its memory
        plain(self, iobinding, run_options)
        note(self, feed, list(bound(iobinding).outputs), iobinding.copy_outputs_to_cpu() if feed else ())

    watch_bindings()
