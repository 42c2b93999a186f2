"""The caller's choices for a packed call."""

import dataclasses

from jaxpack._core.checks import check_choice
from torch_bridge._ops.attention.choice import KERNELS, Implementation
from torch_bridge.hf._model.packable import Packable


@dataclasses.dataclass(frozen=True)
class PackingOptions:
    implementation: Implementation | None = None
    share_prefixes: bool = False
    loss_only: bool = False

    def check(self, target: Packable) -> "PackingOptions":
        """Refuse an option that this model would ignore."""
        check_choice("implementation", self.implementation, tuple(KERNELS))
        name = type(target.model).__name__
        if self.implementation and not any(layer.can_use_segments for layer in target.layers):
            raise ValueError(
                f"implementation has no use, because {name} runs its own attention on the padded "
                "grid. Leave it out."
            )
        if self.loss_only and not target.has_packed_head:
            raise ValueError(
                f"loss_only has no use, because {name} is not a language model whose output layer "
                "runs packed. Leave it out."
            )
        return self
