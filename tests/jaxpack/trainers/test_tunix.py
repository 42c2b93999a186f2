"""tunix's own trainers, stock and packed. `make test-models` installs it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tunix")

import optax
from tunix.sft import peft_trainer
from tunix.sft.dpo import dpo_trainer

import jaxpack
from benchmarks import tunix_runs
from jaxpack import trainers
from jaxpack.trainers._packing import NO_BUCKET, TOO_FULL
from tests.jaxpack.trainers import tunix_jobs as jobs

pytestmark = jobs.STRICT
ONE_BUCKET = jaxpack.Buckets([64])


def dpo(**options):
    return tunix_runs.dpo(jobs.tiny_llama(), optax.sgd(0.1), **options)


def test_sft_with_evaluation_and_gradient_accumulation():
    make = functools.partial(jobs.sft, gradient_accumulation_steps=2)
    stats = jobs.run_both(make, jobs.sft_batches, jobs.sft_batches)
    assert (stats.packed, stats.padded, stats.compilations) == (4 + 2 * 4, {}, 2)
    assert stats.tokens < stats.slots / 2


def test_lora_with_dropout_draws_the_same_numbers():
    make = functools.partial(jobs.sft, lambda: jobs.with_lora(jobs.tiny_llama(), dropout=0.3))
    assert jobs.run_both(make, jobs.sft_batches).packed == 4


@pytest.mark.filterwarnings("ignore:This batch runs padded")
def test_the_batches_that_cannot_be_packed_run_padded_among_the_others():
    def batches():
        plain = jobs.sft_batches([[30, 5, 9, 3], [40, 40, 39, 40], [30, 30, 9, 3], [9, 0, 0, 3]])
        from_padding = jobs.sft_batches([[30, 5, 9, 3]], left=True, prompt=0)
        return plain[:1] + from_padding + plain[1:] + jobs.sft_batches([[9, 5, 4, 3]], left=True)

    make = functools.partial(jobs.sft, gradient_accumulation_steps=2)
    stats = jobs.run_both(make, batches, buckets=ONE_BUCKET)
    assert (stats.packed, stats.compilations) == (3, 2)
    assert (stats.padded.pop(TOO_FULL), stats.padded.pop(NO_BUCKET)) == (1, 1)
    (reason,) = stats.padded.elements()
    assert "depends on the padding" in reason
    assert "tunix/models/" in reason
    assert "jaxpack/trainers/_" not in reason


def own_loss(model, ids, weights, scale):
    inputs = tunix_runs.model_inputs(peft_trainer.TrainingInput(ids, weights))
    logits, _ = model(ids, inputs["positions"], None, inputs["attention_mask"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
    return scale * (losses * weights[:, 1:]).sum(), {"count": weights.sum()}


def with_own_loss(trainer):
    trainer.with_gen_model_input_fn(lambda x: {"ids": x[0], "weights": x[1], "scale": 0.02})
    return trainer.with_loss_fn(own_loss, has_aux=True)


def own_batches():
    return [(x.input_tokens, np.float32(x.input_mask)) for x in jobs.sft_batches()]


def test_a_loss_with_other_names_needs_a_mask_and_may_be_set_afterwards():
    stock = with_own_loss(jobs.sft())
    stock.train(own_batches())
    trainer = with_own_loss(trainers.enable_packing(jobs.sft()))
    with pytest.raises(ValueError, match="Give enable_packing a mask= function"):
        trainer.train(own_batches())
    trainer = with_own_loss(jobs.sft())
    trainers.enable_packing(trainer, mask=lambda batch: np.asarray(batch[0]) != 0, buckets=64)
    trainer.train(own_batches())
    jobs.assert_same(jobs.history(trainer), jobs.history(stock))
    assert (trainers.stats(trainer).packed, trainers.stats(trainer).tokens) == (4, 4 * 64)


def test_an_additive_mask_for_inputs_that_leave_out_the_last_token():
    def inputs(batch):
        ids = batch.input_tokens
        made = tunix_runs.model_inputs(peft_trainer.TrainingInput(ids[:, :-1], batch.input_mask))
        bias = jnp.where(made["attention_mask"], 0.0, -1e9)[:, None]
        return made | {"input_tokens": ids, "attention_mask": bias}

    def loss(model, input_tokens, input_mask, positions, attention_mask):
        logits, _ = model(input_tokens[:, :-1], positions, None, attention_mask[:, 0] == 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, input_tokens[:, 1:])
        return losses.mean(where=input_mask[:, 1:])

    def make():
        return jobs.sft().with_gen_model_input_fn(inputs).with_loss_fn(loss)

    assert jobs.run_both(make, jobs.sft_batches, buckets=64).packed == 4


def test_a_mask_that_leaves_out_tokens_loses_none():
    with pytest.warns(UserWarning, match="depends on the padding"):
        stats = jobs.run_both(jobs.sft, jobs.sft_batches, mask=lambda batch: batch.input_mask)
    assert stats.packed == 0


def test_a_step_that_changes_the_inputs_of_its_loss():
    class Halving(peft_trainer.PeftTrainer):
        def _eval_step(self, model, inputs):
            inputs = self.gen_model_input_fn(inputs)
            inputs["input_mask"] &= jnp.arange(jobs.WIDTH) % 2 == 0
            loss = self.eval_loss_fn(model, **inputs)
            return jax.tree.leaves(loss)[0], None

    def evaluated(prepare):
        trainer = Halving(jobs.tiny_llama(), optax.sgd(0.1), jobs.sft().config)
        prepare(trainer.with_gen_model_input_fn(tunix_runs.model_inputs))
        return trainer.jit_train_and_eval_step()[1](jobs.sft_batches()[0])[0]

    np.testing.assert_allclose(evaluated(trainers.enable_packing), evaluated(id), 1e-5)


def test_a_checkpoint_is_continued_by_a_stock_trainer(tmp_path):
    whole = jobs.sft()
    whole.train(jobs.sft_batches())
    packed = trainers.enable_packing(jobs.sft(checkpoint_root_directory=str(tmp_path)))
    packed.train(jobs.sft_batches()[:2])
    assert trainers.stats(packed).packed == 2
    assert not any(b"jaxpack" in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())
    continued = jobs.sft(checkpoint_root_directory=str(tmp_path))
    assert continued.train_steps == 2
    continued.train(jobs.sft_batches())
    for found, expected in zip(*(jax.tree.leaves(x.model) for x in (continued, whole))):  # noqa: B905
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_only_the_object_changes_and_disabling_restores_it():
    trainer = dpo()
    kinds = [dpo_trainer, *type(trainer).__mro__]
    before = [dict(vars(x)) for x in (trainer, *kinds)]
    trainers.enable_packing(trainers.enable_packing(trainer))
    assert [dict(vars(x)) for x in kinds] == before[1:]
    assert vars(trainers.disable_packing(trainer)) == before[0]
    with pytest.raises(ValueError, match="not enabled"):
        trainers.stats(trainer)


def test_dpo_shares_its_prompts_in_the_reference_pass_too():
    stats = jobs.run_both(dpo, jobs.dpo_batches, jobs.dpo_batches, buckets=52, share_prefixes=True)
    # The rows hold 77 and 73 tokens, of which 51 and 49 are distinct.
    assert (stats.packed, stats.padded, stats.compilations) == (2 * (2 + 4), {}, 3)


def test_dpo_on_text():
    def make():
        trainer = dpo(max_prompt_length=20, max_response_length=12)
        trainer.tokenizer = dpo_trainer.tokenizer_adapter.TokenizerAdapter(tunix_runs.Numerals())
        return trainer

    record = {"prompts": ["4 5 6", "7"], "chosen_responses": ["8 9", "4"]}
    record["rejected_responses"] = ["9", "5 5 5"]
    assert jobs.run_both(make, lambda: [record]).packed == 2


def test_a_subclass_that_prepares_its_own_inputs_keeps_its_reference_pass():
    class Shifted(dpo_trainer.DPOTrainer):
        def _prepare_inputs(self, batch):
            example = super()._prepare_inputs(batch)
            return example.replace(ref_chosen_logps=example.ref_chosen_logps + 1)

    with pytest.warns(UserWarning, match="Shifted._prepare_inputs, which replaces tunix's method"):
        stats = jobs.run_both(lambda: dpo(kind=Shifted), jobs.dpo_batches)
    assert (stats.packed, stats.padded.total()) == (2, 2)


def test_a_release_that_lacks_a_hook_is_refused_and_the_trainer_is_left_as_it_was(monkeypatch):
    trainer = dpo()
    before = dict(vars(trainer))
    monkeypatch.setattr(dpo_trainer, "compute_logps", lambda model, tokens: None)
    with pytest.raises(
        NotImplementedError, match=r"google-tunix 0\.\S+, because its compute_logps"
    ):
        trainers.enable_packing(trainer)
    monkeypatch.delattr(peft_trainer.PeftTrainer, "create_eval_step_fn")
    with pytest.raises(NotImplementedError, match="its DPOTrainer has no create_eval_step_fn"):
        trainers.enable_packing(trainer)
    assert vars(trainer) == before


def test_a_step_that_never_calls_the_loss_is_refused():
    class Own(peft_trainer.PeftTrainer):
        def _eval_step(self, model, inputs):
            return inputs.input_tokens.sum(), None

    trainer = Own(jobs.tiny_llama(), optax.sgd(0.1), jobs.sft().config)
    trainers.enable_packing(trainer.with_gen_model_input_fn(tunix_runs.model_inputs))
    with pytest.raises(NotImplementedError, match="its Own does not call its eval_loss_fn"):
        trainer.train([], jobs.sft_batches())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones((4, 40))}, TypeError, "must be a function"),
        ({"buckets": [64]}, TypeError, r"Try jaxpack.Buckets\(\[64\]\)"),
        ({"buckets": 0}, ValueError, "a bucket size"),
    ],
)
def test_a_bad_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        trainers.enable_packing(jobs.sft(), **options)


def test_a_model_in_place_of_its_trainer_is_refused():
    with pytest.raises(TypeError, match=r"but got Llama3\. Give it the object whose train method"):
        trainers.enable_packing(jobs.tiny_llama())
