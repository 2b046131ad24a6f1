"""Running samples through a session, with a streaming model's state fed back."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]  # also one sample's outputs
State = Mapping[str, str]  # an input: the output that feeds it in the next call
Run = Callable[[Feed], Feed]


class Padded(Feed):
    """A sample that was padded to fit a bucket."""

    blank: Callable[[Feed], Feed]  # zeroes what only answers the padding


class Fresh(Feed):
    """A sample that brings its own state, so that a stream starts again with it."""


def without_padding(feed: Feed, results: Feed) -> Feed:
    """The results with zeros in what a session would crop off, so that nothing is judged by it."""
    return feed.blank(results) if isinstance(feed, Padded) else results


def stream(run: Run, feeds: Iterable[Feed], state: State) -> Iterator[Feed]:
    carried: Feed = {}
    for feed in feeds:
        outputs = run(feed if isinstance(feed, Fresh) else {**feed, **carried})
        carried = {name: outputs[source] for name, source in state.items()}
        yield without_padding(feed, outputs)


def contents(feeds: Iterable[Feed]) -> Iterator[object]:
    """The samples' values, for a fingerprint. The bytes of an array of strings would be only pointers."""
    return (array.tolist() if array.dtype == object else array.tobytes() for feed in feeds for array in feed.values())


def save_feed(path: Path, feed: Feed) -> None:
    """Save a feed without pickling. Names are stored as data, since one need not be a valid file name."""
    arrays = [array.astype(str) if array.dtype == object else array for array in map(np.asarray, feed.values())]
    np.savez(path, np.array(list(feed), str), *arrays)


def load_feed(path: Path) -> Feed:
    with np.load(path) as file:
        arrays = {str(name): file[f"arr_{n}"] for n, name in enumerate(file["arr_0"], 1)}
    return {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays.items()}


def sanitised(name: str) -> str:
    """A tensor's name as Qualcomm's tools write it, where a run of odd characters may have become one."""
    return re.sub(r"[^a-zA-Z0-9]+", "_", name).strip("_")


def joined(results: Sequence[Feed], name: str) -> np.ndarray:
    """One output of every sample, end to end. A sequence output counts as its tensors."""
    parts = [result[name] if isinstance(result[name], list) else [result[name]] for result in results]
    array = np.concatenate([np.ravel(each) for part in parts for each in part] or [np.zeros(0)])
    return array.astype(float) if array.dtype.kind == "f" else array


def peak(arrays: Feed) -> float:
    """The largest finite magnitude in a sample or an answer."""
    numbers = (joined([arrays], name) for name in arrays)
    return max((float(abs(x[np.isfinite(x)]).max(initial=0)) for x in numbers if x.dtype.kind in "fi"), default=0)
