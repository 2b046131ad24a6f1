"""Run a program as `qdqsel run` does, but with the results on the CPU, since the emulator takes minutes a sentence.

Usage: results_on_the_cpu.py RECORDING RESULTS PROGRAM.py ARGUMENT...
"""

import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import onnxruntime as ort

from qdqsel.adapters.artifact import Artifact
from qdqsel.exam.running import LoadedResult
from qdqsel.htp.targets import find_target
from qdqsel.pipeline.opening import load_model
from qdqsel.programs.startup.qdqsel_watching import source_of, wrap
from qdqsel.recordings.folders import read_recording, read_results

calls, results, sys.argv = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
originals, runs = {each.key: each.model for each in read_recording(calls)}, {}


@wrap(ort.InferenceSession, "__init__")
def _open(plain, self, model, *others, **named):
    plain(self, model, *others, **named)
    self.result = runs.get(source_of(model, None).key)


@wrap(ort.InferenceSession, "run")
def _run(plain, self, names, feed, options=None):
    if self.result is None:
        return plain(self, names, feed, options)
    answer = self.result(feed)
    answered.add(self.result)
    return [answer[name] for name in names or (each.name for each in self.get_outputs())]


with ExitStack() as stack:
    answered = set()
    for each in read_results(results):
        result = LoadedResult(Artifact.open(results / each.result), load_model(originals[each.key]), find_target(), {})
        runs[each.key] = stack.enter_context(result.on_cpu())
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert answered == set(runs.values())
