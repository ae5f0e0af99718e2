"""Writes data/tiny-fp8 and data/tiny-gpt-oss. Run it as `tools/python data/make_tiny.py`."""

from pathlib import Path
from typing import Any

import torch
from libraries.models import save_block_fp8, save_gpt_oss
from transformers import AutoConfig, AutoModelForCausalLM


def random_model(model_type: str, **sizes: int) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, vocab_size=256, num_hidden_layers=2, num_attention_heads=4, **sizes
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Biases start at zero, which would hide one that was lost.
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def main() -> None:
    data = Path(__file__).parent
    llama = random_model("llama", hidden_size=128, intermediate_size=256)
    save_block_fp8(llama, data / "tiny-fp8")

    # As in the real model, down_proj is square: a missing transpose would load without complaint.
    gpt_oss = random_model(
        "gpt_oss",
        hidden_size=96,
        intermediate_size=96,
        head_dim=16,
        num_key_value_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
    )
    save_gpt_oss(gpt_oss, data / "tiny-gpt-oss")


if __name__ == "__main__":
    main()
