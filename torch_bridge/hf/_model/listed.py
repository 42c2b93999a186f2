"""The model types that are exact when packed, as the sweep in the tests writes them."""

_EXACT = """
afmoe albert apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid bamba bart beam bert
bert-generation bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom camembert
codegen cohere cohere2 cohere2_moe ctrl cwm data2vec-text deberta deberta-v2 deepseek_v2
deepseek_v3 diffllama distilbert dory dots1 electra embedding_gemma2_text emu3 ergo ernie
ernie4_5 ernie4_5_moe esm esmc eurobert exaone exaone4 exaone_moe falcon falcon_h1 falcon_mamba
flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite got_ocr2 gpt-sw3 gpt2
gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe
granitemoe_swa granitemoehybrid granitemoeshared gte helium hrm_text hunyuan_v1_dense
hunyuan_v1_moe hy_v3 hyperclovax idefics3 inkling2_loop_text inkling2_text inkling_text
internlm3 internvl iquestcoder jais2 jamba jetmoe jina_embeddings_v3 kimi_linear kolibri1 laguna
lara_mini layoutlm lfm2 lfm2_moe lfm3 llama llama4 llama4_text llava longcat_flash longformer
luke mamba mamba2 marian mbart megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe minimax
minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral3 mixtral mllama modernbert
modernbert-decoder modernvbert moshi moss_transcribe_diarize mpnet mpt mra mt5 mvp nanochat
nemotron nemotron_h nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt param2moe
pegasus persimmon phi phi3 phi4_multimodal phimoe plbart qwen2 qwen2_5_vl qwen2_moe qwen2_vl
qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl
qwen3_vl_moe qwen4 qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rembert roberta
roberta-prelayernorm roc_bert roformer sarvam_mla sarvam_moe seed_oss smollm3 smolvlm solar_open
stablelm starcoder2 t5 tapas trocr ultrabert ultravbert umt5 vaultgemma whisper xglm xlm-roberta
xlm-roberta-xl youtu zamba zamba2 zaya
"""
_RIGHT_PADDED_ONLY = """
recurrent_gemma
"""
EXACT = frozenset(_EXACT.split())
RIGHT_PADDED_ONLY = frozenset(_RIGHT_PADDED_ONLY.split())
