"""A whole Llama, with the shapes of its paper. No two of its sizes are equal."""

from support.tensors import filled

WIDTH, INNER, TOKENS, HEADS, KEY_HEADS = 8, 12, 7, 4, 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "vocab_size": TOKENS,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
KEY_WIDTH = WIDTH // HEADS * KEY_HEADS
LAYER = {
    "input_layernorm": [WIDTH],
    "self_attn.q_proj": [WIDTH, WIDTH],
    "self_attn.k_proj": [KEY_WIDTH, WIDTH],
    "self_attn.v_proj": [KEY_WIDTH, WIDTH],
    "self_attn.o_proj": [WIDTH, WIDTH],
    "post_attention_layernorm": [WIDTH],
    "mlp.gate_proj": [INNER, WIDTH],
    "mlp.up_proj": [INNER, WIDTH],
    "mlp.down_proj": [WIDTH, INNER],
}
SHAPES = {"model.embed_tokens": [TOKENS, WIDTH], "model.norm": [WIDTH], "lm_head": [TOKENS, WIDTH]}
SHAPES |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER.items()}
TENSORS = {f"{name}.weight": filled("F32", shape) for name, shape in SHAPES.items()}
TOKENIZER = {"model": {"vocab": {"a": 0, "<s>": 1, "</s>": 2, "<end>": 3}}}


def without(text):
    return {name: tensor for name, tensor in TENSORS.items() if text not in name}


def llama(tensors=TENSORS, **settings):
    """A setting that is ... is left out."""
    config = {key: value for key, value in (CONFIG | settings).items() if value is not ...}
    return {
        "model.safetensors": tensors,
        "config.json": config,
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"eos_token": "</s>"},
    }
