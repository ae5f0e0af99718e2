"""`validate --release` passes what the libraries save and what well-known publishers publish."""

from architectures import save_release, tiny_config
from huggingface_hub import snapshot_download
from pipelines import PIPELINES
from program import run
from pytest import mark

# Decoders, mixtures of experts, hybrids, encoders, encoder-decoders, vision, speech and multimodal.
ARCHITECTURES = """
    afmoe albert apertus arcee aria bart bert big_bird biogpt blenderbot bloom camembert canine clip
    codegen cohere cohere2 convbert ctrl data2vec-text dbrx deberta deberta-v2 deepseek_v2
    deepseek_v3 deepseek_v4 deit distilbert dpt electra ernie ernie4_5 ernie4_5_moe exaone4 falcon
    falcon_mamba flaubert fnet fsmt gemma gemma2 gemma3 gemma3_text gemma4_text glm glm4 glm4_moe
    gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoe granitemoehybrid helium hubert
    idefics3 internvl jamba jetmoe kimi_linear layoutlm led lfm2 lfm2_moe llama llama4 llava
    llava_next longformer longt5 m2m_100 mamba marian mbart megatron-bert minimax mistral mistral3
    mixtral mobilebert mobilenet_v2 modernbert moonshine mpnet mpt mt5 nemotron_h nllb-moe olmo
    olmo2 olmo3 olmoe opt paligemma pegasus persimmon phi phi3 phimoe plbart qwen2 qwen2_5_vl
    qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe rembert roberta roformer
    rwkv segformer siglip smollm3 speech_to_text squeezebert stablelm starcoder2 swin
    switch_transformers t5 umt5 vit vit_mae wav2vec2 wavlm whisper xglm xlm xlm-roberta yolos
""".split()

PUBLISHED = [
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "facebook/detr-resnet-50",
    "facebook/dinov2-small",
    "google-t5/t5-small",
    "intfloat/e5-small-v2",
    "microsoft/resnet-50",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "timm/resnet18.a1_in1k",
]


def assert_passes(folder):
    report = run("validate", folder, "--release", statuses=(0, 1))
    assert [finding for finding in report["findings"] if finding["severity"] == "error"] == []
    assert report["ok"] and report["deep"] and report["tensors"] > 0


@mark.parametrize("model_type", ARCHITECTURES)
def test_transformers_model(tmp_path, model_type):
    save_release(tmp_path, tiny_config(model_type, layers=6))
    assert_passes(tmp_path)


@mark.parametrize("pipeline", PIPELINES)
def test_diffusers_pipeline(tmp_path, pipeline):
    pipeline().save_pretrained(tmp_path)
    assert_passes(tmp_path)


@mark.hub
@mark.parametrize("name", PUBLISHED)
def test_published_model(name):
    wanted = ["*.json", "*.model", "*.safetensors", "*.txt"]
    others = ["onnx/*", "openvino/*"]
    assert_passes(snapshot_download(name, allow_patterns=wanted, ignore_patterns=others))
