"""Find the model types that are exact when packed, by comparing with each sequence alone.

`python -m tests.torch_bridge.hf.sweep` writes the result to the code and to docs/models.md.
With types as its arguments, it only says how those fare.
"""

import functools
import sys
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor

from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto

from tests.processes import ROOT
from tests.torch_bridge.hf import pictures, shrink, tiny
from tests.torch_bridge.hf.tiny import torch, transformers
from torch_bridge.hf import packed_forward
from torch_bridge.hf._models import VERDICT, packable

HAVING = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "ImageTextToText": pictures.OPTIONS,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "": modeling_auto.MODEL_MAPPING_NAMES,
}
_OTHERS = ["embedding_gemma2_text", "mt5", "t5", "umt5"]
_WANTED = {*HAVING["CausalLM"], *HAVING["MaskedLM"], *pictures.OPTIONS, *_OTHERS}
KINDS = sorted(kind for kind in _WANTED if kind in transformers.CONFIG_MAPPING)
# Uneven enough for a recurrent layer to run in two groups.
LENGTHS = (13, 2, 52, 13, 6)


def heads_of(kind):
    return [head for head, kinds in HAVING.items() if kind in kinds]


def examples(model, kind, head):
    if head == "ImageTextToText":
        return pictures.examples(kind)
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(4, 39, (1, length), generator=generator) for length in LENGTHS]
    if packable(model).model is model:
        return [{"input_ids": row} for row in rows]
    return [{"input_ids": row, "decoder_input_ids": row[:, :2]} for row in rows]


def padded(kind, examples, side):
    """One batch, with labels for each token."""
    pad = functools.partial(pad_sequence, batch_first=True, padding_side=side)
    rows = {name: [one[name][0] for one in examples] for name in examples[1]}
    batch = {name: pad(values, padding_value=name == "input_ids") for name, values in rows.items()}
    mask = pad([torch.ones_like(row) for row in rows["input_ids"]])
    return batch | pictures.joined(kind, examples) | {"attention_mask": mask}


def with_labels(batch, head):
    ids = batch["input_ids"]
    if head == "SequenceClassification":
        return batch | {"labels": torch.arange(len(ids)) % 2}
    if head and "decoder_input_ids" not in batch:
        return batch | {"labels": (ids % 2).masked_fill(batch["attention_mask"] == 0, -100)}
    return batch


def difference(got, expected):
    return float((got - expected).abs().max().nan_to_num(9) / expected.abs().max().clamp(min=1))


def compare(model, kind, head, run):
    """Assert that outputs and gradients are those of each sequence alone, and the loss is right."""
    rows = examples(model, kind, head)
    outputs = [model(**row, use_cache=False) for row in rows]
    name = "logits" if "logits" in outputs[0] else "last_hidden_state"
    alone = torch.cat([output[name].flatten(0, -2) for output in outputs])
    weights = torch.randn(alone.shape, generator=torch.Generator().manual_seed(0)) / len(alone)
    gradients = tiny.gradients(model, (alone * weights).sum())
    with torch.no_grad():
        loss = model(**with_labels(padded(kind, rows, "right"), head), use_cache=False).get("loss")
    batch = with_labels(padded(kind, rows, "left"), head)
    output = run(model, **batch)
    real = batch["attention_mask"] == 1
    got = (
        output[name][real] if output[name].shape[:2] == real.shape else output[name].flatten(0, -2)
    )
    found = tiny.gradients(model, (got * weights).sum())
    errors = {name: difference(got, alone), "loss": (loss and difference(output.loss, loss)) or 0}
    # Gradients gather more rounding.
    errors |= {name: difference(found[name], gradient) / 5 for name, gradient in gradients.items()}
    worst = max(errors, key=errors.get)
    assert errors[worst] < 2e-4, f"{worst} differs by {errors[worst]:.2g}"


def built(kind, head):
    """The tiny model, if it can be built and runs padded."""
    options = {"is_decoder": True} if head == "CausalLM" and kind in HAVING["MaskedLM"] else {}
    model = shrink.model(kind, head, **options)
    row = {"input_ids": torch.full((1, 9), 5)}
    if model.config.is_encoder_decoder:
        row["decoder_input_ids"] = row["input_ids"]
    model(**row, use_cache=False)
    return model


def obstacle(kind):
    """Why the type is not to be listed, or None if each of its heads that runs at all is exact."""
    for head in heads_of(kind):
        try:
            model = built(kind, head)
        except Exception as error:
            if head == heads_of(kind)[0] or head == "ImageTextToText":
                return f"no tiny model: {error!r}"
            continue
        if "index_topk" in vars(model.config.get_text_config()):
            # These pass on some batches and fail on others.
            return "it attends to its best keys, and which of equal ones those are varies"
        setattr(model, VERDICT, True)
        try:
            compare(model, kind, head, packed_forward)
        except Exception as error:
            return f"{type(model).__name__}: {error!r}"
    return None


def _quiet():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)


def write(exact):
    words = textwrap.fill(" ".join(exact), 96, break_on_hyphens=False)
    (ROOT / "torch_bridge/hf/_listed.py").write_text(
        '"""The model types that are exact when packed, as the sweep in the tests writes them."""'
        f'\n\n_NAMES = """\n{words}\n"""\nEXACT = frozenset(_NAMES.split())\n'
    )
    page = ROOT / "docs/models.md"
    page.write_text(page.read_text().partition("## Types")[0] + section(exact))


def section(exact):
    """The part of docs/models.md that lists the types."""
    causal = set(HAVING["CausalLM"])
    groups = {
        f"{len(causal & set(exact))} of the {len(causal)} types of causal language model": causal,
        "Encoders": set(HAVING["MaskedLM"]) - causal | {"embedding_gemma2_text"},
        "Tested with images": set(pictures.OPTIONS),
        "Encoder-decoders": set(HAVING["Seq2SeqLM"]),
    }
    lists = {
        title: ", ".join(f"`{x}`" for x in exact if x in kinds) for title, kinds in groups.items()
    }
    paragraphs = (
        textwrap.fill(f"**{title}:** {names}.", 100, break_on_hyphens=False)
        for title, names in lists.items()
    )
    return "## Types\n\n" + "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    kinds = sys.argv[1:] or KINDS
    with ProcessPoolExecutor(2, initializer=_quiet) as pool:
        found = dict(zip(kinds, pool.map(obstacle, kinds), strict=True))
    for kind, why in found.items():
        if why:
            print(f"{kind}: {why[:200]}")
    if not sys.argv[1:]:
        write([kind for kind, why in found.items() if not why])
