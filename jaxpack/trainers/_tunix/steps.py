"""The training and evaluation steps of a `PeftTrainer`, which all of tunix's trainers are.

The trainer still makes and jits its own steps. On the host, a layout is put beside the batch.
While such a step is traced, the trainer's loss is the packed one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxpack._transform.attempts import Attempt
from jaxpack._transform.run.grid import AnyLayout
from jaxpack._transform.trace.arguments import is_array
from jaxpack.trainers._packing import Packing
from jaxpack.trainers._patches import cannot_enter, patched, require_attributes
from jaxpack.trainers._tokens import BatchTokens
from jaxpack.trainers._tunix import masks
from jaxpack.trainers._tunix.experts import declare_experts
from jaxpack.trainers._tunix.modules import undone_if_faulty
from jaxpack.trainers._tunix.rows import row_axes

Function = Callable[..., Any]

_HOOKS = (
    "clear_jit_cache",
    "create_eval_step_fn",
    "create_train_step_fn",
    "eval_loss_fn",
    "gen_model_input_fn",
    "jit_train_and_eval_step",
    "loss_fn",
)


class _Planned(NamedTuple):
    batch: Any
    layout: AnyLayout


@contextlib.contextmanager
def packed_steps(trainer: Any, packing: Packing, whose: str) -> Iterator[None]:
    """`whose` tells the trainers of one learner apart."""
    require_attributes(trainer, "google-tunix", *_HOOKS)
    jit_steps = trainer.jit_train_and_eval_step

    @functools.partial(jax.jit, static_argnums=0)
    def read(make_inputs: Function, batch: Any) -> tuple[Any, Any]:
        named = masks.by_name(make_inputs(batch))
        return None if packing.mask else masks.needed_tokens(named), masks.token_ids(named)

    def tokens_of(batch: Any) -> BatchTokens:
        mask, ids = read(trainer.gen_model_input_fn, batch)
        if packing.mask:
            mask = packing.mask(batch)
        elif mask is None:
            raise ValueError(
                "the loss gets no attention_mask, input_mask, or prompt_mask with completion_mask, "
                "so it is not known which tokens are padding. Give enable_packing a mask= function "
                "from a batch to its (batch, seq_len) mask of real tokens."
            )
        return BatchTokens(mask, jax.tree.leaves(batch) if ids is None else [ids])

    def steps(*args: Any, **kwargs: Any) -> tuple[Function, ...]:
        pairs = zip(("training", "evaluation"), jit_steps(*args, **kwargs), strict=True)
        return tuple(_on_host(x, packing, f"{whose} {name}", tokens_of) for name, x in pairs)

    def creator(create: Function, loss_name: str) -> Function:
        return lambda: _traced(create(), trainer, loss_name, packing)

    with patched(
        trainer,
        jit_train_and_eval_step=steps,
        create_train_step_fn=creator(trainer.create_train_step_fn, "loss_fn"),
        create_eval_step_fn=creator(trainer.create_eval_step_fn, "eval_loss_fn"),
    ):
        trainer.clear_jit_cache()
        yield
    trainer.clear_jit_cache()


def _on_host(step: Any, packing: Packing, program: str, tokens_of: Function) -> Function:
    def run(batch: Any, *args: Any, **kwargs: Any) -> Any:
        return packing.run(
            program,
            tokens_of(batch),
            lambda layout: step(_Planned(batch, layout), *args, **kwargs),
            lambda: step(batch, *args, **kwargs),
        )

    # The trainer logs the size of this function's cache, which it looks for behind a partial.
    vars(run)["jitted_fn"] = getattr(getattr(step, "func", None), "jitted_fn", None)
    return functools.partial(run)


def _traced(step: Function, trainer: Any, loss_name: str, packing: Packing) -> Function:
    @functools.wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        packing.count_compilation(args)
        planned = next((x for x in args if isinstance(x, _Planned)), None)
        if planned is None:
            return step(*args, **kwargs)
        attempt = Attempt(planned.layout, row_axes(trainer))
        loss = _PackedLoss(attempt, getattr(trainer, loss_name), trainer.gen_model_input_fn)
        hooks = {"gen_model_input_fn": loss.make_inputs, loss_name: loss.as_function()}
        modules = args[: next(i for i, x in enumerate(args) if x is planned)]
        with patched(trainer, **hooks), undone_if_faulty(attempt, modules):
            result = step(*(planned.batch if x is planned else x for x in args), **kwargs)
        if not attempt.is_used:
            why = f"the step of its {type(trainer).__name__} does not call its {loss_name}"
            cannot_enter("google-tunix", why)
        return result, attempt.outcome()

    return run


class _PackedLoss:
    """What `gen_model_input_fn` made is made again inside `packed`, and the first copy is unused.

    So its attention mask is evaluated tile by tile, and never for every pair of tokens.
    """

    def __init__(self, attempt: Attempt, loss: Function, make_inputs: Function) -> None:
        self._attempt = attempt
        self._loss = loss
        self._make_inputs = make_inputs
        self._batch = None
        self._made: list[Any] = []

    def make_inputs(self, batch: Any) -> Any:
        inputs = self._make_inputs(batch)
        self._batch = batch
        self._made = _leaves(inputs)[0]
        return inputs

    def as_function(self) -> Function:
        """With the loss's signature, by which NNX turns keywords into positions."""
        return functools.wraps(self._loss, updated=())(lambda *args, **kw: self._call(*args, **kw))

    def _call(self, model: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        given, structure = _leaves((args, kwargs))
        places = {id(x): i for i, x in enumerate(self._made) if is_array(x)}
        remade = {i: places[id(x)] for i, x in enumerate(given) if id(x) in places}
        arrays = {i: x for i, x in enumerate(given) if is_array(x) and i not in remade}
        others = {i: x for i, x in enumerate(given) if not is_array(x)}

        def loss(model: nnx.Module, others: Any, batch: Any, arrays: Any) -> Any:
            declare_experts(model)
            made = _leaves(self._make_inputs(batch))[0] if remade else []
            leaves = others | arrays | {i: made[place] for i, place in remade.items()}
            args, kwargs = jax.tree.unflatten(structure, [leaves[i] for i in range(len(given))])
            return self._loss(model, *args, **kwargs)

        return self._attempt.packed(loss, (2, 3))(model, others, self._batch, arrays)


def _leaves(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, nnx.Module))
