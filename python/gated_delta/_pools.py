"""Operators that take state pools, and write to tensors that the caller may own."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from ._allocation import Empty, quick_empty, traceable_empty
from ._arguments import INTEGERS, Input, refuse_gradients, to_integer
from ._operands import POSITION, new_o, new_states
from ._operation import Operation, Outputs, without_derivative

_SLOTS = (
    Input("read_slots", "N | N, M", optional=True, dtypes=INTEGERS),
    Input("write_slots", "N", optional=True, dtypes=INTEGERS),
    Input("has_initial_state", "N", optional=True, dtypes=(torch.bool, torch.uint8, *INTEGERS)),
    Input("checkpoint_slots", "N, M", optional=True, dtypes=INTEGERS),
    Input("num_accepted_tokens", "N", optional=True, dtypes=INTEGERS),
)
_DESTINATIONS = (
    Input("out", "B, T, HV, V", optional=True, written=True),
    Input("final_state", "N, HV, K, V", optional=True, written=True),
)
_INITIAL_STATE = POSITION["initial_state"]
_READ_SLOTS = -len(_SLOTS + _DESTINATIONS)


class PooledOperation(Operation):
    """An operator whose tensors end with the slots, then `out` and `final_state`.

    The op returns nothing: results that the caller gave no place for are allocated before it. So it
    has no use for output_final_state, the last option of `call`, and takes in_place there instead.
    That says to start from final_state, which a compiler could not be told by passing it twice.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: Sequence[Input],
        options: Sequence[str],
        o_like: str,
        no_backward: str,
    ) -> None:
        """o has the dtype of the input `o_like`, and `no_backward` is the error for a gradient."""
        self._o_like = POSITION[o_like]
        self._no_backward = no_backward
        super().__init__(
            name,
            inputs=(*inputs, *_SLOTS, *_DESTINATIONS),
            options=(*options, "int checkpoint_interval", "int? padding_slot", "bool in_place"),
            returns="()",
            allocate=self._destinations,
        )

    def run(
        self,
        tensors: Sequence[Any],
        slots: Sequence[Any],
        out: Tensor | None,
        final_state: Tensor | None,
        options: Sequence[Any],
        checkpoint_interval: int,
        padding_slot: int | None,
        output_final_state: bool,
        backend: str,
    ) -> tuple[Tensor, Tensor | None]:
        """What the public function returns for these arguments."""
        read_slots, write_slots, _, checkpoint_slots, _ = slots
        writes_slots = write_slots is not None or checkpoint_slots is not None
        if writes_slots and final_state is None:
            final_state = tensors[_INITIAL_STATE]
            if final_state is None:
                name = "checkpoint_slots" if write_slots is None else "write_slots"
                raise ValueError(f"{name}: needs a pool, as initial_state or as final_state")
        interval, padding = 0, None
        if checkpoint_slots is not None:
            interval = to_integer("checkpoint_interval", checkpoint_interval)
        if (writes_slots or read_slots is not None) and padding_slot is not None:
            padding = to_integer("padding_slot", padding_slot)
        o, final_state = self.call(
            (*tensors, *slots, out, final_state),
            (*options, interval, padding, bool(output_final_state)),
            backend,
        )
        return o, final_state if output_final_state else None

    def _destinations(
        self, tensors: Sequence[Any], options: Sequence[Any], empty: Empty
    ) -> Outputs:
        o, final_state = tensors[-2], tensors[-1]
        if o is None:
            o = new_o(tensors[2], tensors[self._o_like].dtype, empty)
        if final_state is None and options[-1]:
            final_state = new_states(tensors, options, empty)
            if tensors[_READ_SLOTS] is not None:
                final_state.zero_()  # A skipped sequence writes no state.
        return o, final_state

    def _dispatch(self, tensors: Sequence[Any], options: Sequence[Any], backend: str) -> Outputs:
        def run(*given: Any) -> Outputs:
            outputs = self._destinations(given, options, traceable_empty)
            inputs = list(given[:-2])
            in_place = given[-1] is not None and given[-1] is inputs[_INITIAL_STATE]
            if in_place:
                inputs[_INITIAL_STATE] = None
            self.op(*inputs, *outputs, *options[:-1], in_place, backend)
            return outputs

        if tensors[-2] is None and tensors[-1] is None:
            return without_derivative(self._no_backward, run, tensors)
        refuse_gradients(self._inputs, tensors, "a call that writes in place has no backward pass")
        return run(*tensors)

    def _run(self, tensors: Sequence[Any], options: Sequence[Any], backend: str) -> Outputs:
        outputs = self._destinations(tensors, options, quick_empty)
        try:
            ran = self._launch(backend, tensors[:-2], outputs, options)
        except ValueError as error:
            raise ValueError(re.sub("^o:", "out:", str(error))) from None  # C's name for it
        for given in tensors[-2:]:
            if given is not None and ran:
                _increment_version((given,))
        return outputs

    def _kernel(self, *arguments: Any) -> None:
        tensors, (*options, in_place), backend = self._split(arguments)
        if in_place:
            tensors = (*tensors[:_INITIAL_STATE], tensors[-1], *tensors[_INITIAL_STATE + 1 :])
        self._run(tensors, (*options, False), backend)

    def _fake_kernel(self, *arguments: Any) -> None:
        pass
