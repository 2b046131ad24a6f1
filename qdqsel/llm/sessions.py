"""A bundle's graphs, opened in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import onnxruntime as ort

from qdqsel.htp.ports import encoding_of_port, usage_of
from qdqsel.llm.bundle import EMBEDDINGS, Bundle, compiled_file, quantized_file
from qdqsel.llm.runner import Graph, GraphPart
from qdqsel.runtime.feeds import Feed
from qdqsel.session import InferenceSession

Place = Literal["htp", "cpu"]


class Graphs(NamedTuple):
    prefill: Graph
    decode: Graph  # the same, in a bundle of one graph


def open_graphs(folder: Path, bundle: Bundle, on: Place, provider_options: Mapping[str, str]) -> Graphs:
    def session(part: str) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        if on == "htp":
            options.add_session_config_entry("ep.share_ep_contexts", str(int(bundle.shared_weights)))
            return InferenceSession(folder / compiled_file(part), options, provider_options=dict(provider_options))
        # Weights are dequantized once, and no integer kernel changes the rounding.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        return ort.InferenceSession(folder / quantized_file(part), options, ["CPUExecutionProvider"])

    embeddings, reads = np.load(folder / EMBEDDINGS, mmap_mode="r"), "x" if bundle.format_version == 1 else "x_0"
    graphs = [
        Graph([_as_part(session(part)) for part in bundle.part_names(graph)], tokens, embeddings, reads)
        for graph, tokens in bundle.lengths.items()
    ]
    return Graphs(graphs[0], graphs[-1])


def _as_part(session: ort.InferenceSession) -> GraphPart:
    inputs, outputs = ([each.name for each in side] for side in (session.get_inputs(), session.get_outputs()))
    ports = usage_of(session.get_modelmeta().custom_metadata_map).io

    def run(values: Feed) -> Feed:  # past our own session's conversions, which the graph has made already
        return dict(zip(outputs, ort.InferenceSession.run(session, outputs, {name: values[name] for name in inputs})))

    return GraphPart(run, {name: encoding_of_port(port) for name, port in ports.items()})
