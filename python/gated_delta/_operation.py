"""How a call reaches the library: directly, or as a torch.library op.

PyTorch's dispatcher costs more host time than a kernel launch, so an eager call on plain tensors
goes around it. Anything that the dispatcher would have acted on goes through it.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ._arguments import Input, check_backend, check_inputs
from ._native import binding

Outputs = tuple[Any, ...]

# While this holds a list, operations append their plans to it and run nothing.
recorded_plans: ContextVar[list[Any] | None] = ContextVar("recorded_plans", default=None)

_library = torch.library.Library("gated_delta", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)


def _needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether a tracer, a transform, autograd or a special tensor has a say in this call."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return True
    for tensor in tensors:
        if tensor is not None and (
            (type(tensor) is not Tensor and type(tensor) is not Parameter)
            or tensor.is_neg()
            or (tensor.requires_grad and is_grad_enabled())
        ):
            return True
    return False


class Operation:
    """One function of the C interface, registered as `torch.ops.gated_delta.<name>`.

    The op takes the inputs, the options and the back end's name. `allocate(inputs, options)`
    returns the empty, contiguous outputs, and so is also the op's fake rule.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: Sequence[Input],
        options: Sequence[str] = (),
        returns: str,
        allocate: Callable[[Sequence[Any], Sequence[Any]], Outputs],
    ) -> None:
        self._inputs = inputs
        self._allocate = allocate
        self._native = binding[name]
        parameters = ", ".join([*(each.schema for each in inputs), *options, "str backend"])
        _library.define(f"{name}({parameters}) -> {returns}", tags=_TAGS)
        _library.impl(name, self._op_kernel(self._run), "CompositeExplicitAutograd")
        fake = self._op_kernel(lambda tensors, options, _: allocate(tensors, options))
        torch.library.register_fake(f"gated_delta::{name}", fake, lib=_library)
        self._op = getattr(torch.ops.gated_delta, name).default

    def call(self, tensors: Sequence[Any], options: Sequence[Any], backend: str) -> Outputs:
        """Run the operation and return its outputs."""
        if _needs_dispatcher(tensors):
            self._check(tensors, backend)
            outputs = self._op(*tensors, *options, backend)
            return outputs if isinstance(outputs, tuple) else (outputs,)
        try:
            return self._run(tensors, options, backend)
        except MemoryError as error:  # DLPack's name for a workspace that did not fit
            raise torch.OutOfMemoryError(str(error)) from None
        except Exception:
            # A bad argument never gets as far as a launch, so only a failed call pays to name it.
            try:
                self._check(tensors, backend)
            except (TypeError, ValueError) as named:
                raise named from None
            raise

    def _check(self, tensors: Sequence[Any], backend: str) -> None:
        check_inputs(self._inputs, tensors)
        check_backend(backend)

    def _run(self, tensors: Sequence[Any], options: Sequence[Any], backend: str) -> Outputs:
        # The binding could allocate outputs as it does the workspace, but returning them through
        # DLPack is slower, and leaves storage that PyTorch cannot resize.
        outputs = self._allocate(tensors, options)
        plans = recorded_plans.get()
        plan = self._native(
            plans is not None, get_num_threads(), backend, *tensors, *outputs, *options
        )
        if plans is not None:
            plans.append(plan)
        return outputs

    def _op_kernel(self, function: Callable[..., Outputs]) -> Callable[..., Any]:
        """`function(tensors, options, backend)`, in the dispatcher's calling convention."""
        count = len(self._inputs)

        def kernel(*arguments: Any) -> Any:
            outputs = function(arguments[:count], arguments[count:-1], arguments[-1])
            return outputs if len(outputs) > 1 else outputs[0]

        return kernel
