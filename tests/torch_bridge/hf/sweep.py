"""Find the model types that are exact when packed, by comparing with the untouched model.

`python -m tests.torch_bridge.hf.sweep` writes the result to the code and to docs/models.md.
With types as its arguments, it only says how those fare.
"""

import contextlib
import sys
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor

from transformers.models.auto import modeling_auto

from tests.processes import ROOT
from tests.torch_bridge.hf import pictures, shrink, tiny
from tests.torch_bridge.hf.tiny import torch, transformers
from torch_bridge import hf
from torch_bridge.hf._model.packable import VERDICT, Verdict, packable

HAVING = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "ImageTextToText": pictures.OPTIONS,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QuestionAnswering": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "MultipleChoice": modeling_auto.MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES,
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


def padded(kind, head, examples, side):
    """One batch, with a label on each token that is predicted from a real one."""
    lengths = torch.tensor([one["input_ids"].shape[1] for one in examples])[:, None]
    # Longformer packs only a width that its window divides.
    columns = torch.arange(int(lengths.max()) + 4)
    # A hole comes after the first token, and so parts no image.
    real = {
        "right": columns < lengths,
        "left": columns >= len(columns) - lengths,
        "holes": (columns == 0) | (columns > len(columns) - lengths),
    }[side]
    batch = pictures.joined(kind, examples) | {"attention_mask": real.long()}
    for name in examples[1]:
        values = torch.cat([one[name] for one in examples], int(name != "decoder_input_ids"))
        if name != "decoder_input_ids":
            values = torch.full(real.shape, int(name == "input_ids")).masked_scatter(real, values)
        batch[name] = values
    if head == "MultipleChoice":
        return {name: x[None] for name, x in batch.items()} | {"labels": torch.tensor([1])}
    if head == "SequenceClassification":
        return batch | {"labels": torch.arange(len(real)) % 2}
    if head not in ("", "QuestionAnswering") and "decoder_input_ids" not in batch:
        is_scored = real & real.roll(1, 1) & (columns > 0)
        return batch | {"labels": (batch["input_ids"] % 2).masked_fill(~is_scored, -100)}
    return batch


def on_real_tokens(output, mask):
    x = next(output[x] for x in ("logits", "start_logits", "last_hidden_state") if x in output)
    return x[mask == 1] if x.shape[:2] == mask.shape else x.flatten(0, -2)


def weighed(x):
    return (x * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))).sum() / len(x)


def assert_alike(got, expected):
    def difference(name):
        ours = got.get(name, 0 * expected[name])
        gap = (ours - expected[name]).abs().max().nan_to_num(9)
        # Gradients gather more rounding.
        return float(gap / expected[name].abs().max().clamp(min=1)) / (5 if "." in name else 1)

    worst = max(expected, key=difference)
    assert difference(worst) < 2e-4, f"{worst} differs by {difference(worst):.2g}"


def results(model, batch, head):
    """The outputs on real tokens, the loss and the gradients."""
    routes = hasattr(model.config.get_text_config(), "output_router_logits") and head == "CausalLM"
    # In older releases some models fail on that option even untouched.
    routes = routes and not tiny.IS_OLDER
    output = model(**batch, use_cache=False, **{"output_router_logits": True} if routes else {})
    found = {"output": on_real_tokens(output, batch["attention_mask"])}
    found |= {name: output[name] for name in ("loss", "pooler_output") if name in output}
    return found | tiny.gradients(model, weighed(found["output"]))


@torch.no_grad()
def next_step(model, batch):
    """The logits of one step of decoding, from the cache of a first call."""
    ids = batch["input_ids"]
    mask = batch["attention_mask"]
    output = model(input_ids=ids, attention_mask=mask)
    caches = {x: output[x] for x in ("cache", "cache_params", "past_key_values") if x in output}
    if not caches:
        return {}
    mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return {"next step": model(input_ids=ids[:, :1], attention_mask=mask, **caches).logits}


def compare(model, kind, head, side):
    """Assert that `enable_packing` changes no number. Return its counts."""
    batch = padded(kind, head, examples(model, kind, head), side)
    expected = results(model, batch, head)
    # Some tiny models cannot decode even untouched.
    with contextlib.suppress(Exception):
        expected |= next_step(model, batch) if head == "CausalLM" else {}
    try:
        got = results(hf.enable_packing(model), batch, head)
        assert_alike(got | (next_step(model, batch) if "next step" in expected else {}), expected)
        return hf.stats(model)
    finally:
        hf.disable_packing(model)


def compare_alone(model, kind, head):
    """Assert that `packed_forward` gives the outputs of each sequence alone."""
    rows = examples(model, kind, head)
    batch = padded(kind, head, rows, "left")
    with torch.no_grad():
        alone = [on_real_tokens(model(**x, use_cache=False), torch.ones(0)) for x in rows]
        got = on_real_tokens(hf.packed_forward(model, **batch), batch["attention_mask"])
    assert_alike({"alone": got}, {"alone": torch.cat(alone)})


def built(kind, head):
    """The tiny model, if it can be built and runs padded."""
    options = {"is_decoder": True} if head == "CausalLM" and kind in HAVING["MaskedLM"] else {}
    model = shrink.model(kind, head, **options)
    row = {"input_ids": torch.full((1, 9), 5)}
    if model.config.is_encoder_decoder:
        row["decoder_input_ids"] = row["input_ids"]
    if head == "MultipleChoice":
        row = {name: x[None] for name, x in row.items()}
    model(**row, use_cache=False)
    return model


def reasons(kind):
    """Why the type is not to be listed, and else why only with padding on the right, or None."""
    other_sides = None
    for head in heads_of(kind):
        try:
            model = built(kind, head)
        except Exception as error:
            if head == heads_of(kind)[0] or head == "ImageTextToText":
                return f"no tiny model: {error!r}", None
            continue
        if "index_topk" in vars(model.config.get_text_config()):
            # These pass on some batches and fail on others.
            return "it attends to its best keys, and which of equal ones those are varies", None
        setattr(model, VERDICT, Verdict())
        try:
            counts = compare(model, kind, head, "right")
            assert counts.packed or "summary_type" in str(counts), "it ran padded"
            if head not in ("QuestionAnswering", "MultipleChoice"):
                compare_alone(model, kind, head)
        except Exception as error:
            return f"{type(model).__name__}: {error!r}", None
        try:
            for side in ("left", "holes"):
                compare(model, kind, head, side)
        except Exception as error:
            other_sides = f"{type(model).__name__}, {side}: {error!r}"
    return None, other_sides


def _quiet():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)


def write(exact, right_only):
    exact_words, right_words = (
        textwrap.fill(" ".join(kinds), 96, break_on_hyphens=False) for kinds in (exact, right_only)
    )
    (ROOT / "torch_bridge/hf/_model/listed.py").write_text(
        '"""The model types that are exact when packed, as the sweep in the tests writes them."""'
        f'\n\n_EXACT = """\n{exact_words}\n"""\n_RIGHT_PADDED_ONLY = """\n{right_words}\n"""\n'
        "EXACT = frozenset(_EXACT.split())\n"
        "RIGHT_PADDED_ONLY = frozenset(_RIGHT_PADDED_ONLY.split())\n"
    )
    page = ROOT / "docs/models.md"
    page.write_text(page.read_text().partition("## Types")[0] + section(exact, right_only))


def section(exact, right_only):
    """The part of docs/models.md that lists the types."""
    causal = set(HAVING["CausalLM"])
    groups = {
        f"{len(causal & set(exact))} of the {len(causal)} types of causal language model": causal,
        "Encoders": set(HAVING["MaskedLM"]) - causal | {"embedding_gemma2_text"},
        "Tested with images": set(pictures.OPTIONS),
        "Encoder-decoders": set(HAVING["Seq2SeqLM"]),
        "Packed only with the padding on the right": set(right_only),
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
        found = dict(zip(kinds, pool.map(reasons, kinds), strict=True))
    for kind, (at_all, other_sides) in found.items():
        if at_all or other_sides:
            print(f"{kind}: {(at_all or other_sides)[:200]}")
    if not sys.argv[1:]:
        write([x for x in kinds if not found[x][0]], [x for x in kinds if found[x][1]])
