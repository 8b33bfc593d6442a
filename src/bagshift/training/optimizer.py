"""AdamW without the Python overhead of `step`, which is a fifth of a small model's step."""

from collections.abc import Iterable

import torch
from torch import Tensor


class FusedAdamW(torch.optim.AdamW):
    """Gives exactly the weights of `torch.optim.AdamW(fused=True)`, and has the same state."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, decay: float) -> None:
        super().__init__(parameters, learning_rate, weight_decay=decay, fused=True)

    def apply_gradients(self) -> None:
        """Do what `step` and then `zero_grad` do."""
        [group] = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        # `step` creates a parameter's state, and groups the parameters by dtype.
        if not all(states) or len({parameter.dtype for parameter in parameters}) != 1:
            self.step()
        else:
            step_counts = [state["step"] for state in states]
            with torch.no_grad():
                torch._foreach_add_(step_counts, 1)
                torch._fused_adamw_(
                    parameters,
                    [parameter.grad for parameter in parameters],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    step_counts,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=False,
                )
        for parameter in parameters:
            parameter.grad = None
