"""Each family against its own library, bit for bit; and the places where a library differs."""

import pytest
import torch
from checks import assert_same_bits, bits_of, read_tensors
from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
from libraries import with_auto_round as auto_round
from libraries import with_autoawq as autoawq
from libraries import with_bitsandbytes as bnb
from libraries import with_compressed_tensors as ct
from libraries import with_mlx as mlx
from libraries import with_modelopt as modelopt
from libraries import with_torch
from libraries.exl2_formula import exl2_head
from libraries.sample import random_weight
from program import convert, run
from pytest import mark

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
every_dtype = mark.parametrize("dtype", [BF16, F16, F32], ids=str)


def convert_sample(sample, folder, *options):
    (dense,) = sample.dense.values()
    dtype = str(dense.dtype).removeprefix("torch.")
    return convert(sample.save(folder / "in"), folder / "out", "--dtype", dtype, *options)


@pytest.fixture
def check(tmp_path):
    def check_sample(sample):
        assert_same_bits(convert_sample(sample, tmp_path), sample.expected())
        chunked = convert_sample(sample, tmp_path / "chunked", "--chunk-rows", 7)
        assert_same_bits(chunked, sample.expected())
        run("validate", tmp_path / "in", "--deep", "--strict")
        run("diff", tmp_path / "in", tmp_path / "out")

    return check_sample


@pytest.fixture
def both(tmp_path):
    def ours_and_theirs(sample):
        (ours,) = read_tensors(convert_sample(sample, tmp_path)).values()
        return ours, sample.dense["weight"]

    return ours_and_theirs


@every_dtype
@mark.parametrize("element", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_torch_block_fp8(check, dtype, element):
    check(with_torch.block_fp8(random_weight(300, 261, dtype), getattr(torch, f"float8_{element}")))


@every_dtype
@mark.parametrize("shape", [(192, 96), (2 * 333, 416)], ids=str)
def test_transformers_gpt_oss(check, dtype, shape):
    check(with_torch.gpt_oss(random_weight(*shape, dtype)))


@mark.parametrize("bits", range(2, 9))
@mark.parametrize("symmetric", [True, False])
def test_compressed_tensors_groups(check, bits, symmetric):
    check(ct.integers(random_weight(75, 288, BF16), bits, group_size=32, symmetric=symmetric))


@mark.parametrize(("bits", "packed"), [(3, True), (4, True), (7, True), (8, True), (8, False)])
@mark.parametrize("strategy", ["channel", "tensor"])
@mark.parametrize("symmetric", [True, False])
def test_compressed_tensors_odd_row_length(check, bits, packed, strategy, symmetric):
    weight = random_weight(45, 203, F16)
    check(ct.integers(weight, bits, packed, strategy=strategy, symmetric=symmetric))


def test_compressed_tensors_act_order(check):
    """The library no longer writes a g_idx, so its codes and its result are shuffled alike."""
    weight = random_weight(72, 256, BF16)
    sample = ct.integers(weight, 4, group_size=32, symmetric=False)
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0))
    codes = unpack_from_int32(sample.stored["weight_packed"], 4, weight.shape)
    sample.stored["weight_packed"] = pack_to_int32(codes[:, order], 4)
    sample.stored["weight_g_idx"] = (order // 32).int()
    sample.quantization_config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    sample.dense["weight"] = sample.dense["weight"][:, order]
    check(sample)


@every_dtype
@mark.parametrize(
    "settings",
    [
        {"strategy": "tensor"},
        {"strategy": "channel"},
        {"strategy": "group", "group_size": 64},
        {"strategy": "block", "block_structure": [128, 64]},
    ],
    ids=lambda settings: settings["strategy"],
)
def test_compressed_tensors_fp8(check, dtype, settings):
    check(ct.fp8(random_weight(200, 320, dtype), **settings))


@mark.parametrize("quantize", [ct.nvfp4, ct.mxfp4, ct.mxfp8])
def test_compressed_tensors_microscaled(check, quantize):
    check(quantize(random_weight(75, 288, BF16)))


@every_dtype
@mark.parametrize("quantize", [modelopt.nvfp4, modelopt.mxfp4, modelopt.mxfp8])
def test_modelopt_microscaled(check, dtype, quantize):
    check(quantize(random_weight(75, 288, dtype)))


def test_modelopt_fp8(check):
    check(modelopt.fp8(random_weight(75, 203, F32)))


@mark.parametrize("bits", [2, 3, 4, 8])
@mark.parametrize("version", [1, 2])
@mark.parametrize(("group", "act_order"), [(32, False), (128, True), (-1, False)])
def test_auto_round_gptq(check, bits, version, group, act_order):
    check(auto_round.gptq(random_weight(160, 384, F16), bits, group, version, act_order))


@mark.parametrize("group", [32, 128, 384])
def test_autoawq_gemm(check, group):
    check(autoawq.gemm(random_weight(160, 384, F16), group))


@every_dtype
@mark.parametrize("nested", [False, True])
def test_bitsandbytes_nf4(check, dtype, nested):
    check(bnb.four_bit(random_weight(160, 384, dtype), "nf4", nested=nested))


@every_dtype
@mark.parametrize("kind", ["nf4", "fp4"])
@mark.parametrize(("block", "nested"), [(64, True), (256, False)])
def test_bitsandbytes_blocks_across_odd_rows(check, dtype, kind, block, nested):
    check(bnb.four_bit(random_weight(175, 203, dtype), kind, block, nested))


@mark.parametrize("storage", [BF16, F32], ids=str)
def test_bitsandbytes_codes_labelled_as_floats(check, storage):
    check(bnb.four_bit(random_weight(64, 128, BF16), "nf4", storage=storage))


@every_dtype
def test_bitsandbytes_int8(check, dtype):
    check(bnb.int8(random_weight(75, 203, dtype)))


@every_dtype
@mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 64), (5, 32), (6, 128), (8, 64)])
def test_mlx_affine(check, dtype, bits, group):
    check(mlx.quantize(random_weight(75, 384, dtype), "affine", bits, group))


@every_dtype
@mark.parametrize(("mode", "bits", "group"), [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)])
def test_mlx_microscaled(check, dtype, mode, bits, group):
    check(mlx.quantize(random_weight(75, 288, dtype), mode, bits, group))


def test_exl2_formula(check):
    check(exl2_head(301, [(8, 32), (6, 128), (5, 64), (4, 128), (4, 32), (3, 96), (2, 16)]))


def test_modelopt_nvfp4_differs_only_in_the_sign_of_zero(both):
    ours, theirs = both(modelopt.nvfp4(random_weight(75, 288, BF16), negative_zeros=True))
    assert torch.equal(ours, theirs)
    assert not torch.equal(bits_of(ours), bits_of(theirs))


@every_dtype
def test_bitsandbytes_native_fp4_differs_only_in_the_sign_of_zero(both, dtype):
    """The native kernel, used for even rows, reads code 8 as -0; the stored table says +0."""
    ours, theirs = both(bnb.four_bit(random_weight(160, 384, dtype), "fp4", nested=True))
    assert torch.equal(ours, theirs)


def test_modelopt_fp8_rounds_its_scale_first(both):
    ours, theirs = both(modelopt.fp8(random_weight(75, 288, BF16)))
    assert (bits_of(ours) - bits_of(theirs)).abs().max() == 1


def test_compressed_tensors_rounds_to_the_scale_type_first(both):
    sample = ct.integers(random_weight(75, 288, F16), 8, group_size=32)
    sample.dense["weight"] = sample.dense["weight"].to(BF16)
    ours, theirs = both(sample)
    assert (bits_of(ours) - bits_of(theirs)).abs().max() == 1


@mark.parametrize("dtype", [BF16, F16], ids=str)
def test_mlx_affine_rounds_its_product_first(both, dtype):
    sample = mlx.quantize(random_weight(75, 384, dtype), "affine", 4, 64, widen_scales=False)
    ours, theirs = both(sample)
    largest_product = 15 * sample.stored["scales"].float().abs().repeat_interleave(64, 1)
    error = (ours.float() - theirs.float()).abs()
    assert error.any()
    assert (error <= torch.finfo(dtype).eps * largest_product).all()
