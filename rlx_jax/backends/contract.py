"""What a backend module provides."""

from typing import NamedTuple, Protocol

from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result


class Strategy(NamedTuple):
    """How a backend would run a call, for `explain`."""

    tiles: object = None
    copies: tuple[str, ...] = ()


class Backend(Protocol):
    """No size is ever 0. `refusal` and `strategy` may look only at the operands' shapes."""

    def refusal(self, problem: Problem, operands: Operands, device: Device) -> str | None:
        """Why this backend cannot run the call (both passes), or None if it can."""

    def strategy(self, problem: Problem, operands: Operands, device: Device) -> Strategy: ...

    def forward(self, problem: Problem, operands: Operands, device: Device) -> Result:
        """The output, with whichever other fields `problem` asks for."""

    def backward(
        self,
        problem: Problem,
        operands: Operands,
        device: Device,
        result: Result,
        cotangent: Result,
    ) -> Operands:
        """The gradient of `qkv`, and of the bias, scale and slopes if in `problem.gradients`.

        `result` is this backend's own, with statistics. `cotangent.residual` may be None.
        The caller works out the gradients of the sinks and of a bias that all keys share.
        """
