"""An input or output above the HTP's rank leaves a Reshape on the CPU. Its Q/DQ nodes need not stay there too."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import Encoding, carried_encoding, encoding_of
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE, RESHAPES
from qdqsel.graph.qdq import insert_qdq
from qdqsel.graph.values import is_float, made_by, op_of, operand, rank_of
from qdqsel.htp.kernels import MAX_RANK


def keep_qdq_off_high_ranks(editor: Editor) -> None:
    """Move each rounding across the Reshape, to the side that has the low rank."""
    graph = editor.model.graph
    high = [value for value in (*graph.inputs, *graph.outputs) if rank_of(value) > MAX_RANK and is_float(value)]
    for reshape in [node for node in graph if op_of(node) in RESHAPES] if high else ():
        source, before = _unrounded(operand(reshape))
        if source in high and source.is_graph_input() and before:
            reshape.replace_input_with(0, source)
            for encoding in before[::-1]:
                if [encoding_of(each) for each in reshape.successors() if op_of(each) == QUANTIZE] != [encoding]:
                    insert_qdq(editor, reshape, reshape.outputs[0], encoding, after=True)
    for output in (value for value in high if value.is_graph_output()):
        source, after = _unrounded(output)
        if (last := made_by(source, *RESHAPES)) and after and len(source.uses()) == 1:
            for encoding in after:
                if encoding != carried_encoding(operand(last)):
                    last.replace_input_with(0, insert_qdq(editor, last, operand(last), encoding))
            editor.replace(output, source)
    if high:
        remove_dead(graph)


def _unrounded(value: ir.Value) -> tuple[ir.Value, list[Encoding]]:
    """The value before its Q/DQ pairs, and their encodings in order."""
    encodings: list[Encoding] = []
    while (back := made_by(value, DEQUANTIZE)) and (there := made_by(back.inputs[0], QUANTIZE)):
        if (encoding := encoding_of(back)) is None or not encoding.per_tensor or encoding != encoding_of(there):
            break
        value, encodings = operand(there), [encoding, *encodings]
    return value, encodings
