"""Writing a model to disk, and the weights that it holds."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from qdqsel.errors import QdqselError, root_cause
from qdqsel.graph.editing import all_graphs
from qdqsel.graph.values import array_of, walk

INLINE_BYTES = 1 << 30  # more weights than this go to a file beside the model
_ALWAYS_INLINE_BYTES = 4096  # shapes and scales stay in the model, where shape inference needs them
_ALIGNMENT = 64  # bytes, so that ONNX Runtime can use a weight where it is mapped
SCRATCH_INLINE_BYTES = 16 << 20  # for working copies, where a separate file saves memory


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in all_graphs(root):
            yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for node in walk(root):
            for found in node.attributes.data.values():
                if found.type is ir.AttributeType.TENSOR and found.value is not None:
                    yield found.value


def external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    return (tensor for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor))


def relocate(model: ir.Model, find: Callable[[ir.ExternalTensor], Path]) -> None:
    """Make each external tensor read the file that `find` gives for it."""

    def moved(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        path, place = find(tensor), (tensor.offset, tensor.length, tensor.dtype)
        return ir.ExternalTensor(path.name, *place, shape=tensor.shape, name=tensor.name or "", base_dir=path.parent)

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for value in (value for graph in all_graphs(root) for value in graph.initializers.values()):
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = moved(value.const_value)
        for node in walk(root):
            for name, found in list(node.attributes.data.items()):
                if isinstance(found.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, moved(found.value))


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model))


def write(model: ir.Model, path: Path, inline_bytes: int = INLINE_BYTES, embed: bool = False) -> Path:
    """Write straight to `path`, with the weights in `<name>.data` if they are large or were external."""
    if embed:
        ir.external_data.load_to_model(model)
    external = not embed and (weight_bytes(model) > inline_bytes or any(external_tensors(model)))
    data = f"{path.name}.data" if external else None
    try:
        ir.save(model, path, "protobuf", data, size_threshold_bytes=_ALWAYS_INLINE_BYTES)
    except ir.serde.SerdeError as error:
        if isinstance(root_cause(error), UnicodeDecodeError):  # protobuf reads such text, and will not write it
            raise QdqselError("A name or description in the model is not valid UTF-8. Export it again.") from None
        raise
    return path


def write_sharing(model: ir.Model, path: Path, location: str) -> None:
    """Write a model with its weights in a file that others use too. Those that it holds already are not added."""
    copy, shared = model.clone(), path.with_name(location)
    known = {
        hashlib.sha256(tensor.tobytes()).digest(): tensor.offset
        for other in path.parent.glob("*.onnx")
        for tensor in _released(external_tensors(ir.load(other)))
    }
    with shared.open("ab") as file:
        for value in (value for graph in all_graphs(copy.graph) for value in graph.initializers.values()):
            tensor = value.const_value
            if tensor is None or tensor.dtype == ir.DataType.STRING:
                continue
            if tensor.nbytes <= _ALWAYS_INLINE_BYTES:
                value.const_value = ir.Tensor(array_of(tensor), tensor.dtype, name=value.name)
                continue
            raw = tensor.tobytes()
            if (key := hashlib.sha256(raw).digest()) not in known:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                known[key] = file.tell()
                file.write(raw)
            value.const_value = ir.ExternalTensor(
                location,
                known[key],
                len(raw),
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
            )
    for tensor in external_tensors(model):
        tensor.release()
    ir.save(copy, path, "protobuf")


def _released(tensors: Iterable[ir.ExternalTensor]) -> Iterator[ir.ExternalTensor]:
    """Windows cannot move a file that is mapped."""
    for tensor in tensors:
        yield tensor
        tensor.release()
