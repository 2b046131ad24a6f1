"""The float model on the CPU: the source of calibration samples, and what accuracy is measured against."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qdqsel.llm import graphs
from qdqsel.llm.cache import MASKED
from qdqsel.llm.checkpoint import EMBEDDINGS, Checkpoint
from qdqsel.llm.decoding import Graph
from qdqsel.runtime.cpu import open_on_cpu
from qdqsel.runtime.feeds import Feed


@contextmanager
def float_graph(checkpoint: Checkpoint, tokens: int, context: int) -> Iterator[Graph]:
    with open_on_cpu(graphs.decoder(checkpoint, tokens, context)) as run:
        yield Graph(run, tokens, checkpoint.config, checkpoint[EMBEDDINGS])


def first_token_cache(graph: Graph, token: int, context: int) -> Feed:
    """The first token's activations are far larger than any other's, so it never enters a quantized graph."""
    shapes, room = graphs.cache_shapes(graph.config, context - graph.tokens), context - graph.tokens
    feed: Feed = {graphs.cache_names(name).past: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    feed["mask"] = np.where(np.arange(context) == room, 0, 100 * MASKED) * np.ones((graph.tokens, 1))
    feed |= {"x": graph.embeddings[[token] * graph.tokens], **graph.config.rotation(np.zeros(graph.tokens))}
    outputs = graph.run({name: array.astype(np.float32) for name, array in feed.items()})
    return {name: outputs[name].take([0], graphs.token_axis(name)) for name in shapes}
