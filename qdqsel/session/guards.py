"""Every way to run a session, guarded against an input beyond the model's limits and a loop that is cut short."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from qdqsel.errors import QdqselError
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.runtime.input_limits import InputLimits, beyond_limits, limits_of

CUT_SHORT = "A loop was cut short on this input, so the result is wrong. Raise max_trips."
Names = Sequence[str] | None


class GuardedSession(ort.InferenceSession):
    """A session that never gives an answer which it knows to be wrong."""

    open_original: Callable[[], ort.InferenceSession] | None = None  # on the CPU, if the model was lowered from one

    @functools.cached_property
    def input_limits(self) -> InputLimits:
        return limits_of(self.get_modelmeta().custom_metadata_map)

    @functools.cached_property
    def _original(self) -> ort.InferenceSession | None:
        return self.open_original() if self.open_original else None

    @functools.cached_property
    def _has_alarm(self) -> bool:
        return self.get_outputs()[-1].name == TRIP_LIMIT_HIT

    def _check(self, read: Callable[[str], Any], given: Sequence[str] | Mapping[str, Any]) -> None:
        if error := beyond_limits(self.input_limits, {name: read(name) for name in self.input_limits if name in given}):
            raise error

    def _with_alarm(self, names: Names) -> Names:
        return [*names, TRIP_LIMIT_HIT] if names and self._has_alarm else names

    def _within_trips(self, names: Names, results: Sequence[Any]) -> Sequence[Any]:
        if self._has_alarm and _as_array(results[-1]):
            raise QdqselError(CUT_SHORT)
        return results[:-1] if names and self._has_alarm else results

    def run(self, output_names: Names, input_feed: Any, run_options: Any = None) -> Sequence[Any]:
        """Run as ONNX Runtime does. An input that the model cannot hold is answered by the original, or raises."""
        if error := beyond_limits(self.input_limits, input_feed):
            if self._original is None:
                raise error
            names = [each.name for each in self._original.get_outputs()]
            answers = dict(zip(names, self._original.run(None, input_feed, run_options)))
            wanted = output_names or [each.name for each in self.get_outputs()]
            return [(answers | {TRIP_LIMIT_HIT: np.array(False)})[name] for name in wanted]
        if not self._has_alarm:
            return super().run(output_names, input_feed, run_options)
        return self._within_trips(output_names, super().run(self._with_alarm(output_names), input_feed, run_options))

    def run_with_ort_values(self, output_names: Names, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        self._check(input_dict_ort_values.__getitem__, input_dict_ort_values)
        results = super().run_with_ort_values(self._with_alarm(output_names), input_dict_ort_values, run_options)
        return self._within_trips(output_names, results)

    def run_async(
        self, output_names: Names, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> Any:
        def guarded(results: Sequence[Any], data: Any, error: str) -> None:
            try:
                results = results if error else self._within_trips(output_names, results)
            except QdqselError as refusal:
                results, error = [], refusal.message
            callback(results, data, error)

        self._check(input_feed.__getitem__, input_feed)
        return super().run_async(self._with_alarm(output_names), input_feed, guarded, user_data, run_options)

    def run_with_ortvaluevector(
        self, run_options: Any, feed_names: Any, feeds: Any, fetch_names: Any, fetches: Any, fetch_devices: Any
    ) -> None:
        self._check(lambda name: feeds[feed_names.index(name)].numpy(), feed_names)
        if self._has_alarm and TRIP_LIMIT_HIT not in fetch_names:
            raise QdqselError(f"This model's loop can be cut short. Also fetch its output {TRIP_LIMIT_HIT}.")
        super().run_with_ortvaluevector(run_options, feed_names, feeds, fetch_names, fetches, fetch_devices)
        if self._has_alarm and fetches[fetch_names.index(TRIP_LIMIT_HIT)].numpy():
            raise QdqselError(CUT_SHORT)

    def io_binding(self) -> ort.IOBinding:
        return _Binding(self)

    def run_with_iobinding(self, iobinding: ort.IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, _Binding):
            if self.input_limits or self._has_alarm:
                raise QdqselError("This session checks what is bound. Make the binding with its io_binding().")
            return super().run_with_iobinding(iobinding, run_options)
        self._check(lambda name: iobinding.inputs[name](), iobinding.inputs)
        if self._has_alarm and TRIP_LIMIT_HIT not in iobinding.outputs:
            iobinding.bind_alarm()
        super().run_with_iobinding(iobinding, run_options)
        if self._has_alarm and iobinding.alarm():
            raise QdqselError(CUT_SHORT)
        return None


def guard(session: ort.InferenceSession, open_original: Callable[[], ort.InferenceSession] | None) -> None:
    """Guard a session of any class, which is open already."""
    if not isinstance(session, GuardedSession):
        session.__class__ = _guarded(session.__class__)
    session.open_original = open_original


@functools.cache
def _guarded(plain: type) -> type:
    return GuardedSession if plain is ort.InferenceSession else type(plain.__name__, (plain, GuardedSession), {})


def _as_array(value: Any) -> np.ndarray:
    return value.numpy() if isinstance(value, ort.OrtValue) else np.asarray(value)


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    dtype = np.dtype(
        onnx.helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type
    )
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize * int(np.prod(shape))), dtype)


class _Binding(ort.IOBinding):
    """A binding that remembers how to read its inputs, and keeps a loop's alarm out of the user's outputs."""

    def __init__(self, session: ort.InferenceSession) -> None:
        super().__init__(session)
        self.inputs: dict[str, Callable[[], np.ndarray]] = {}
        self.outputs: dict[str, bool] = {}  # in their order, and whether the user bound each

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self.inputs[name] = lambda: arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: ort.OrtValue) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self.inputs[name] = ortvalue.numpy

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        self.inputs[name] = functools.partial(_at_address, buffer_ptr, element_type, shape)

    def bind_output(self, name: str, *arguments: Any, **named: Any) -> None:
        super().bind_output(name, *arguments, **named)
        self.outputs[name] = True

    def bind_ortvalue_output(self, name: str, ortvalue: ort.OrtValue) -> None:
        super().bind_ortvalue_output(name, ortvalue)
        self.outputs[name] = True

    def bind_alarm(self) -> None:
        super().bind_output(TRIP_LIMIT_HIT)
        self.outputs[TRIP_LIMIT_HIT] = False

    def alarm(self) -> bool:
        return bool(super().get_outputs()[list(self.outputs).index(TRIP_LIMIT_HIT)].numpy())

    def _users(self, results: Sequence[Any]) -> list[Any]:
        return [each for each, is_users in zip(results, self.outputs.values()) if is_users]

    def get_outputs(self) -> list[ort.OrtValue]:
        return self._users(super().get_outputs())

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return self._users(super().copy_outputs_to_cpu())

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self.outputs.clear()
