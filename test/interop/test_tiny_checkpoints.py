"""The samples in data/, against transformers' own decoding of them."""

import pytest
import torch
from checks import assert_same_bits, generate, load_cleanly, logits_of
from libraries.models import weights_of
from program import ROOT, convert, run
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

TOKENS = torch.arange(3, 250, 19)[None]


@pytest.mark.parametrize(
    ("name", "config"), [("tiny-fp8", FineGrainedFP8Config), ("tiny-gpt-oss", Mxfp4Config)]
)
def test_converts_to_the_model_that_transformers_decodes(tmp_path, name, config):
    source = ROOT / "data" / name
    run("validate", source, "--deep", "--strict")
    decoded, report = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config(dequantize=True), output_loading_info=True
    )
    assert not any(report.values()), report

    out = convert(source, tmp_path / "out", "--max-shard-size", "200KB")
    assert_same_bits(out, weights_of(decoded))
    ours = load_cleanly(out)
    assert torch.equal(logits_of(ours, TOKENS), logits_of(decoded, TOKENS))
    assert generate(ours, TOKENS) == generate(decoded, TOKENS)
