"""The smallest checkpoints that will do."""

from support.tensors import Tensor, filled

ONE = filled("F32", [2, 2])
FP8_CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def fp8(shape=(2, 2), code=0x38):
    """Code 0x38 is 1."""
    return filled("U8", shape, code)._replace(dtype="F8_E4M3")


def scaled(name="a", scale=2.0, code=0x38):
    return {
        f"{name}.weight_scale": filled("F32", [], scale),
        f"{name}.weight": fp8(code=code),
    }


def raw(text):
    return Tensor("U8", [len(text)], text.encode())


def checkpoint(tensors, config=None):
    return {"model.safetensors": tensors} | ({} if config is None else {"config.json": config})


def quantized_by(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}
