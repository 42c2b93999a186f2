"""`Layout`, the plan of a packed batch."""

import dataclasses
import importlib
import itertools
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import jax
import numpy as np

from jaxpack._core.arrays import HasShape, is_traced

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


class _Ints(HasShape, Protocol):
    def tolist(self) -> Any: ...
    def __getitem__(self, index: Any, /) -> Self: ...


IntsT = TypeVar("IntsT", bound=_Ints)
PlanT = TypeVar("PlanT", bound="DataclassInstance")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layout(Generic[IntsT]):
    """Where each token of a padded batch lies in the packed buffer. Make one with `plan`.

    It is a frozen pytree of int32 arrays or tensors, whose last three fields are static.

    >>> jaxpack.plan([[1, 1, 0, 0], [0, 1, 1, 1]], capacity=8)
    Layout(batch=2, seq_len=4, tokens=5, capacity=8, fill=62.5%)

    Attributes:
        indices: `(capacity,)`, each slot's flat index in the padded grid. Filler has
            `batch * seq_len`.
        segment_ids: `(capacity,)`, `i + 1` on the tokens of row `i`, and 0 on filler.
        positions: `(capacity,)`, each token's rank in its sequence, and 0 on filler.
        seqlens: `(batch,)`, the real tokens of each row.
        cu_seqlens: `(batch + 1,)`, the running totals of `seqlens`.
        cu_seqlens_padded: `(batch + 1,)`, the offset of each row in the buffer.
        overflow: `()`, the tokens that did not fit. Only `check=False` lets it pass 0.
        batch: the rows of the padded grid.
        seq_len: the width of the padded grid.
        capacity: the length of the packed buffer.
    """

    __module__ = "jaxpack"

    indices: IntsT
    segment_ids: IntsT
    positions: IntsT
    seqlens: IntsT
    cu_seqlens: IntsT
    cu_seqlens_padded: IntsT
    overflow: IntsT
    batch: int = dataclasses.field(metadata={"static": True})
    seq_len: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        grid = f"batch={self.batch}, seq_len={self.seq_len}"
        seqlens = self.seqlens
        if is_traced(seqlens) or not hasattr(seqlens, "tolist") or seqlens.shape != (self.batch,):
            return f"Layout({grid}, capacity={self.capacity})"
        tokens = sum(seqlens.tolist())
        lost = self.overflow.tolist()
        fill = f"fill={tokens / max(self.capacity, 1):.1%}" + (f", overflow={lost}" if lost else "")
        return f"Layout({grid}, tokens={tokens}, capacity={self.capacity}, {fill})"

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """The same plan on another device. Accelerate's `send_to_device` calls this.

        >>> import torch_bridge
        >>> torch_bridge.plan(torch.ones(1, 2)).to("meta").segment_ids.device
        device(type='meta')

        Args:
            device: a torch device for a layout of tensors, or else a JAX device or sharding.
            non_blocking: do not wait for a copy of tensors from the host. A copy to the host always
                waits, because the plan is read there.

        Returns:
            A new layout, with the same values and dtypes.

        Raises:
            TypeError: if `device` is no device of the layout's own library.
        """
        return moved_to(self, device, non_blocking)

    def packed_seq_params(self) -> dict[str, Any]:
        """The fields of Megatron's `PackedSeqParams`.

        A tail of filler counts as one more sequence, since Megatron expects the offsets to cover
        the buffer.

        >>> params = jaxpack.plan([[1, 0, 0], [1, 1, 1]], align=2).packed_seq_params()
        >>> params["cu_seqlens_q_padded"], params["max_seqlen_q"]
        (Array([0, 2, 6], dtype=int32), 4)

        Returns:
            The keywords for `PackedSeqParams(**this)`. They include `total_tokens`, from which
            Mamba layers find the boundaries, if the installed Megatron has it, as 0.17 does.

        Raises:
            TypeError: under `jit`, because the longest length is a Python int.
        """
        totals, padded, longest = self._covering_offsets()
        return {
            "qkv_format": "thd",
            "cu_seqlens_q": totals,
            "cu_seqlens_kv": totals,
            "cu_seqlens_q_padded": padded,
            "cu_seqlens_kv_padded": padded,
            "max_seqlen_q": longest,
            "max_seqlen_kv": longest,
            **({"total_tokens": self.capacity} if _megatron_takes("total_tokens") else {}),
        }

    def flash_attn_args(self, *, causal: bool) -> dict[str, Any]:
        """The arguments of flash-attn's variable-length kernel.

        That kernel writes nothing past the last offset, in the gradients too. So a tail of filler
        counts as one more sequence.

        >>> layout = jaxpack.plan([[1, 0, 0], [1, 1, 1]], capacity=6)
        >>> layout.flash_attn_args(causal=False)["cu_seqlens_q"]
        Array([0, 1, 4, 6], dtype=int32)

        Args:
            causal: whether the attention is causal.

        Returns:
            The keywords for `flash_attn_varlen_func(q, k, v, **this)`.

        Raises:
            ValueError: if there is alignment filler and `causal` is false. The kernel takes that
                filler for the end of its sequence, and only a causal mask hides it.
            TypeError: under `jit`, because the longest length is a Python int.
        """
        totals, padded, longest = self._covering_offsets()
        if not causal and totals.tolist() != padded.tolist():
            raise ValueError(
                "this layout has alignment filler, which flash-attn would attend to when "
                "causal=False. Plan with align=1."
            )
        return {
            "cu_seqlens_q": padded,
            "cu_seqlens_k": padded,
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
            "causal": causal,
        }

    def _covering_offsets(self) -> tuple[IntsT, IntsT, int]:
        """`cu_seqlens`, `cu_seqlens_padded` and the longest span, with any tail as a sequence."""
        check_single(self.indices)
        if is_traced(self.cu_seqlens_padded):
            raise TypeError("these arguments hold Python ints. Ask for them outside jit.")
        offsets = self.cu_seqlens_padded.tolist()
        longest = max(end - start for start, end in itertools.pairwise([*offsets, self.capacity]))
        tail = self.capacity - offsets[-1]
        if not tail:
            return self.cu_seqlens, self.cu_seqlens_padded, longest
        return _extended(self.cu_seqlens, tail), _extended(self.cu_seqlens_padded, tail), longest


def _extended(offsets: Any, length: int) -> Any:
    """An array or tensor of offsets, with one more sequence of this length."""
    values = offsets.tolist()
    values.append(values[-1] + length)
    if hasattr(offsets, "new_tensor"):
        return offsets.new_tensor(values)
    device = offsets.sharding if getattr(offsets, "committed", False) else None
    return jax.device_put(np.array(values, offsets.dtype), device)


def _megatron_takes(field: str) -> bool:
    try:
        params = importlib.import_module("megatron.core.packed_seq_params").PackedSeqParams
    except ImportError:
        return False
    return field in {known.name for known in dataclasses.fields(params)}


def moved_to(plan: PlanT, device: Any, non_blocking: bool) -> PlanT:
    """A dataclass of arrays or tensors on another device."""
    tensors = {name: x for name, x in vars(plan).items() if hasattr(x, "is_cpu")}
    if tensors:
        moved = {
            name: x.to(device=device, non_blocking=non_blocking and x.is_cpu)
            for name, x in tensors.items()
        }
        return dataclasses.replace(plan, **moved)
    if not isinstance(device, jax.Device | jax.sharding.Sharding):
        raise TypeError(
            f"this layout holds JAX arrays, which cannot go to {device!r}. "
            "Convert it with torch_bridge.to_torch first."
        )
    return jax.device_put(plan, device)


def check_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {type(layout).__name__}. Call plan(mask).")
    check_single(layout.indices)


def check_single(indices: HasShape) -> None:
    if indices.ndim != 1:
        raise ValueError(
            f"layout.indices has shape {tuple(indices.shape)}, so this is a stack of "
            "layouts. Map over it with jax.vmap."
        )
