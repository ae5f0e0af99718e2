"""Nothing is guessed: what is refused, and which flag settles it."""

import json
import math

from cli import dialects, layouts, torchao_layouts
from cli.samples import FP8_CONFIG, ONE, checkpoint, fp8, quantized_by, raw, scaled
from support.folders import INDEX, shard_name, sharded
from support.program import ProgramTest
from support.tensors import encode, filled, load, read_header, tensor


def altered(layout, config=None, **parts):
    """The checkpoint of a one-module layout with parts replaced, or removed by None."""
    stored = layout.stored | {f"p.{name}": part for name, part in parts.items()}
    kept = {name: part for name, part in stored.items() if part is not None}
    return checkpoint(kept, layout.config if config is None else config)


def renamed(tensors, prefix):
    return {prefix + name.removeprefix("p"): part for name, part in tensors.items()}


def comfy_file(tensors, **formats):
    layers = {name: {"format": layout} for name, layout in formats.items()}
    metadata = {"format": "pt", "_quantization_metadata": json.dumps({"layers": layers})}
    return checkpoint(encode(tensors, metadata))


def with_groups(config, **groups):
    """A compressed-tensors config with more groups."""
    settings = config["quantization_config"]
    return {"quantization_config": settings | {"config_groups": settings["config_groups"] | groups}}


def relabelled(layout, **label):
    return altered(layout, comfy_quant=raw(json.dumps(label)))


def torchao_file(case, changes=None, **parts):
    """With keys of the weight's description replaced, and parts replaced or removed by None."""
    layout, metadata = case
    entry = json.loads(metadata["p.weight"]) | (changes or {})
    stored = layout.stored | {f"p._weight_{name}": part for name, part in parts.items()}
    kept = {name: part for name, part in stored.items() if part is not None}
    return checkpoint(encode(kept, metadata | {"p.weight": json.dumps(entry)}), layout.config)


ROTATED = {"format": "int8_tensorwise", "convrot": True}
INT8 = dialects.comfy_integers({"format": "int8_tensorwise"}, (1, 40))
AO_INT8, AO_MX = torchao_layouts.int8(), torchao_layouts.mx("float4_e2m1fn_x2", tiled=True)
GPTQ, EXL2 = layouts.gptq(4), layouts.exl2()
ASYMMETRIC, NF4 = layouts.packed_integers(4, symmetric=False), layouts.bitsandbytes(storage="BF16")
FP8_GROUP = {"weights": {"num_bits": 8, "type": "float", "symmetric": True}}
WHOLE_TILES = {"p.weight": fp8([128, 128]), "p.weight_scale": filled("U8", [128, 4], 127)}
MXFP4 = layouts.mxfp4("weight", "U8", "weight_scale", "U8", quantized_by("quark"))
WORDS = filled("I32", [4, 4], 1)

REFUSALS = [
    ("scale-shape", checkpoint({"a.weight": fp8([64, 64]), "a.weight_scale_inv": ONE})),
    ("scale-shape", checkpoint({"a.weight": fp8([4, 8]), "a.scale": filled("F32", [6])})),
    ("orphan-scale", checkpoint(scaled() | {"b.weight_scale_inv": ONE})),
    ("orphan-scale", checkpoint(scaled() | {"a.weight": ONE})),
    ("missing-scale", checkpoint({"a.weight": fp8()}, FP8_CONFIG)),
    ("missing-scale", checkpoint(scaled() | {"b.weight": fp8()})),
    ("missing-scale", checkpoint({"a.weight": fp8(), "a.my_scale": filled("F32", [])})),
    (
        "missing-part",
        checkpoint({"x_blocks": filled("U8", [1, 2, 1, 16], 1)}, quantized_by("mxfp4")),
    ),
    ("missing-part", altered(GPTQ, scales=None)),
    ("missing-part", altered(EXL2, q_scale_max=None)),
    ("missing-part", altered(GPTQ, quantized_by("gptq", bits=4, group_size=64, desc_act=True))),
    ("missing-part", checkpoint(encode(GPTQ.stored, {"format": "pt", "gptq_desc_act": "True"}))),
    ("missing-part", altered(ASYMMETRIC, weight_zero_point=None)),
    (
        "missing-part",
        altered(ASYMMETRIC, with_groups(ASYMMETRIC.config, fp8=FP8_GROUP), weight_zero_point=None),
    ),
    (
        "missing-part",
        checkpoint(
            scaled(),
            layouts.compressed_tensors("float-quantized", **FP8_GROUP["weights"], actorder="group"),
        ),
    ),
    (
        "missing-part",
        checkpoint(
            {"p.weight": NF4.stored["p.weight"]},
            quantized_by("bitsandbytes", bnb_4bit_quant_storage="bfloat16"),
        ),
    ),
    ("missing-scale", checkpoint({"a.weight": fp8()}, {"llm_config": FP8_CONFIG})),
    ("orphan-scale", checkpoint(GPTQ.stored | {"q.scales": ONE}, GPTQ.config)),
    ("orphan-scale", checkpoint(EXL2.stored | {"q.q_scale": WORDS}, EXL2.config)),
    ("name-clash", altered(GPTQ, weight=ONE)),
    ("missing-part", altered(INT8, weight_scale=None)),
    ("scale-shape", altered(INT8, weight_scale=filled("F32", [40]))),
    ("scale-shape", relabelled(INT8, format="int8_blockwise", group_size=8)),
    ("bad-layout", relabelled(INT8, **ROTATED, convrot_groupsize=16)),
    ("bad-layout", relabelled(INT8, **ROTATED, convrot_groupsize=4, orig_shape=[9, 39])),
    ("bad-layout", altered(INT8, weight=fp8([9, 40]))),
    *(("missing-part", torchao_file(AO_INT8, **{part: None})) for part in ("qdata", "zero_point")),
    ("missing-part", torchao_file(AO_INT8, qdata=None, scale=None, zero_point=None)),
    ("bad-layout", torchao_file(AO_INT8, {"_tensor_data_names": ["qdata", "scale"]})),
    ("bad-layout", torchao_file(AO_INT8, {"_type": "Float8Tensor"})),
    ("scale-shape", torchao_file(AO_INT8, scale=filled("F32", [3, 5]))),
    *(
        ("scale-shape", torchao_file(AO_INT8, {"_data": {"block_size": size}}))
        for size in ([1, 48], [32], [0, 32], None)
    ),
    ("scale-shape", torchao_file(AO_MX, scale=filled("U8", [140, 3], 127))),
]

BAD_DATA = [
    ("zero-scale", checkpoint(scaled(scale=0))),
    *(("bad-scale", checkpoint(scaled(scale=scale))) for scale in (-1, math.inf, math.nan)),
    ("bad-scale", altered(MXFP4, weight_scale=filled("U8", [5, 3], 255))),
    ("bad-scale", altered(GPTQ, scales=filled("F16", [3, 64], math.inf))),
    ("bad-group-table", altered(GPTQ, g_idx=tensor("I32", [160], [0] * 159 + [3]))),
    ("bad-group-table", altered(GPTQ, g_idx=tensor("I32", [160], [-1] + [1] * 159))),
    ("bad-group-table", altered(EXL2, q_invperm=tensor("I32", [208], [1, *range(1, 208)]))),
    ("bad-group-table", altered(EXL2, q_groups=filled("I16", [12], 7))),
    ("overflow", checkpoint(scaled(scale=3e38, code=0x7E))),
]

UNSUPPORTED = {
    "marlin": altered(GPTQ, quantized_by("gptq", bits=4, checkpoint_format="marlin")),
    "bitblas": altered(GPTQ, quantized_by("gptq", bits=4, checkpoint_format="bitblas")),
    "rotation": altered(GPTQ, quantized_by("gptq", bits=4, group_size=64, rotation="hadamard")),
    "gemv": altered(GPTQ, quantized_by("awq", bits=4, version="GEMV")),
    "gemv layouts": altered(
        GPTQ,
        {},
        qweight=filled("I32", [64, 32], 1),
        scales=filled("F16", [64, 8]),
        qzeros=filled("I32", [64, 1], 1),
    ),
    "two different global scales": checkpoint(
        {
            "experts.gate_up_proj": filled("U8", [3, 4, 8], 1),
            "experts.gate_up_proj_weight_scale": fp8([3, 4, 1]),
            "experts.gate_up_proj_weight_scale_2": tensor("F32", [3, 2], range(1, 7)),
        },
        quantized_by("modelopt", quant_algo="NVFP4"),
    ),
    "mxfp6": altered(MXFP4, weight=filled("U8", [5, 72], 1)),
    "exl3": checkpoint({"p.trellis": filled("I16", [1, 1, 16], 1), "p.suh": ONE, "p.svh": ONE}),
    "hqq": checkpoint({"p.W_q": WORDS, "p.scale": ONE, "p.zero": ONE, "p.nbits": WORDS}),
    "aqlm": checkpoint({"p.codes": WORDS, "p.codebooks": ONE, "p.scales": ONE}),
    "svdquant": checkpoint({"p.qweight": filled("I8", [2, 2], 1), "p.wscales": ONE}),
    "sparse": checkpoint({"p.compressed": ONE, "p.bitmask": raw("x"), "p.shape": WORDS}),
    "sdnq": checkpoint({"p.weight": filled("I8", [2, 2], 1), "p.scale": ONE}, quantized_by("sdnq")),
    "uses sdnq": checkpoint({"p.weight": fp8(), "p.scale": ONE, "p.svd_up": ONE}),
    "'novel' with 'convrot'": relabelled(INT8, format="novel", convrot=True),
    "asym_w4a8_int8": relabelled(INT8, format="asym_w4a8_int8"),
    "convrot": relabelled(INT8, format="int8_blockwise", convrot=True),
    **{
        f"convrot_groupsize is {size}": relabelled(INT8, **ROTATED, convrot_groupsize=size)
        for size in (0, 8, 4**9)
    },
    "true or false": relabelled(INT8, format="int8_tensorwise", convrot="yes"),
    "int4plainint32tensor": torchao_file(AO_INT8, {"_type": "Int4PlainInt32Tensor"}),
    "intxopaquetensor": torchao_file(
        torchao_layouts.subclass("IntxOpaqueTensor", {"packed_weights": ONE}, None)
    ),
    "fp6_e3m2": torchao_file(AO_MX, {"_data": {"elem_dtype": "fp6_e3m2", "block_size": 32}}),
    "is_permuted": torchao_file(AO_INT8, {"_data": {"block_size": [1, 32], "is_permuted": True}}),
    "novel": torchao_file(
        AO_INT8, {"_tensor_data_names": ["qdata", "scale", "zero_point", "novel"]}, novel=ONE
    ),
    "torchao's names": checkpoint(AO_INT8[0].stored),
    "torchao's older": checkpoint({"p.weight:qdata": fp8(), "p.weight:scale": ONE}),
    "vptq": checkpoint({"p.indices": WORDS}, quantized_by("vptq")),
}


class Refusals(ProgramTest):
    def test_faults_that_headers_show(self):
        for code, files in REFUSALS:
            with self.subTest(code=code, tensors=list(files["model.safetensors"])):
                source = self.folder(files)
                self.refuse(source, code)
                self.refuse(source, code, "--dry-run")
                self.unquant("validate", source, status=1, error=code)
                self.unquant("inspect", source)

    def test_faults_in_the_data(self):
        for number, (code, files) in enumerate(BAD_DATA):
            with self.subTest(code=code, number=number):
                source = self.folder(files)
                self.assertIn('"tensor"', self.refuse(source, code).finding(code))
                self.unquant("validate", "--deep", source, status=1, error=code)

    def test_unsupported_layouts_are_named(self):
        for name, files in UNSUPPORTED.items():
            with self.subTest(name):
                source = self.folder(files)
                outcome = self.refuse(source, "unsupported", "--allow", "unsupported")
                self.assertIn(name, outcome.finding("unsupported").lower())
                self.unquant("validate", source, warning="unsupported")
                self.unquant("validate", "--deep", source, status=1, error="unsupported")
                self.unquant("inspect", source)

    def test_a_refused_key_is_reported_once(self):
        for key, value in (("checkpoint_format", "marlin"), ("version", "GEMV"), ("rotation", 1)):
            with self.subTest(key):
                config = quantized_by("gptq", bits=4, group_size=64, **{key: value})
                side = {"quantize_config.json": config["quantization_config"]}
                outcome = self.refuse(self.folder(altered(GPTQ, config) | side), "unsupported")
                (finding,) = outcome.report["findings"]
                self.assertIn(key, finding["message"])

    def test_foreign_names(self):
        for layout in (layouts.mlx(4, "qwen3_next"), EXL2._replace(config={"model_type": "phi3"})):
            with self.subTest(layout.config["model_type"]):
                stored = {
                    k.replace("p.", "layers.0.self_attn.q_proj.", 1): v
                    for k, v in layout.stored.items()
                }
                source = self.folder(checkpoint(stored, layout.config))
                self.refuse(source, "foreign-names")
                self.unquant("validate", source, warning="foreign-names")
                dest = self.convert(source, "--allow", "foreign-names", "--dtype", "fp32")
                self.assertEqual(list(load(dest).values()), list(layout.dense.values()))

    def test_a_packed_stack_whose_model_wants_it_transposed(self):
        stored = {
            "layers.0.mlp.experts.down_proj_packed": filled("U8", [2, 32, 16], 0x21),
            "layers.0.mlp.experts.down_proj_scale": filled("U8", [2, 32, 1], 127),
        }
        weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
        config = quantized_by(
            "compressed-tensors",
            format="mxfp4-pack-quantized",
            config_groups={"group_0": {"targets": ["Linear"], "weights": weights}},
        )
        for model_type in ("llama4", "aria", "openai_privacy_filter"):
            with self.subTest(model_type):
                source = self.folder(checkpoint(stored, config | {"model_type": model_type}))
                self.refuse(source, "foreign-names")
        self.convert(self.folder(checkpoint(stored, config | {"model_type": "qwen3_moe"})))

    def test_an_mx_grid_that_may_be_tiled(self):
        self.refuse(self.folder(comfy_file(WHOLE_TILES, other="mxfp8")), "ambiguous-layout")
        self.convert(self.folder(checkpoint(WHOLE_TILES)))

    def test_packed_bytes_whose_state_is_in_a_lost_shard(self):
        state = dict(NF4.stored)
        files = sharded({"p.weight": state.pop("p.weight")}, state)
        source = self.folder({name: files[name] for name in (shard_name(1, 2), INDEX)})
        self.refuse(source / shard_name(1, 2), "missing-part")

    def test_a_pattern_does_not_pass_over_a_lost_scale(self):
        files = sharded({"n.w": fp8([4])}, {"n.s": filled("F32", [])})
        source = self.folder({name: files[name] for name in (shard_name(1, 2), INDEX)})
        self.refuse(source / shard_name(1, 2), "missing-part", "--scale", "*.w=*.s")

    def test_one_comfy_shard_may_have_its_scale_in_another(self):
        (content,) = comfy_file({"p.weight": fp8()}, p="float8_e4m3fn").values()
        self.refuse(self.folder({shard_name(1, 2): content}) / shard_name(1, 2), "missing-part")


class DecodingTest(ProgramTest):
    def decoded(self, files, *flags, **expected):
        return load(self.convert(self.folder(files), "--dtype", "fp32", *flags, **expected))


class Descriptions(DecodingTest):
    def test_comfy_metadata_with_or_without_the_outer_prefix(self):
        layout, outer = layouts.mxfp8(comfy=True), "model.diffusion_model.p"
        del layout.stored["p.comfy_quant"]
        for stored, described in ((outer, "p"), ("p", outer)):
            files = comfy_file(renamed(layout.stored, stored), **{described: "mxfp8"})
            self.assertEqual(self.decoded(files), renamed(layout.dense, stored))

    def test_bytes_that_nothing_describes_may_be_rotated(self):
        files = altered(INT8, comfy_quant=None)
        outcome = self.refuse(self.folder(files), "ambiguous-layout")
        self.assertIn("--assume int8=plain", outcome.finding("ambiguous-layout"))
        self.assertEqual(self.decoded(files, "--assume", "int8=plain"), INT8.dense)

    def test_an_assumption_does_not_overrule_a_label(self):
        layout = dialects.comfy_integer_layouts()["ConvRot in fours"]
        self.assertEqual(self.decoded(altered(layout), "--assume", "int8=plain"), layout.dense)

    def test_torchao_shards_that_describe_only_their_own_weights(self):
        (stored, dense, config), metadata = AO_INT8
        files = sharded({"n.weight": ONE}, stored) | {"config.json": config}
        own = {"tensor_names": '["n.weight"]', "n.weight": '{"_type": "Tensor"}'}
        kept = {"format": "pt", "note": '{"_type": "mine"}'}
        files[shard_name(1, 2)] = encode({"n.weight": ONE}, own | kept)
        files[shard_name(2, 2)] = encode(stored, metadata)
        dest = self.convert(self.folder(files), "--dtype=fp32")
        self.assertEqual(load(dest), dense | {"n.weight": ONE})
        self.assertEqual(read_header(dest / "model.safetensors")[0]["__metadata__"], kept)

    def test_comfy_fp8_needs_no_scale(self):
        files = comfy_file({"p.weight": fp8()}, p="float8_e4m3fn")
        self.assertEqual(self.decoded(files), {"p.weight": ONE})

    def test_a_side_file_wins_under_its_older_spelling(self):
        config = quantized_by("gptq", bits=4, group_size=60, checkpoint_format="gptq_v2")
        side = {"quantize_config.json": {"q_group_size": 64, "format": "gptq"}}
        self.assertEqual(self.decoded(altered(GPTQ, config) | side), GPTQ.dense)

    def test_gptq_settings_in_the_header(self):
        metadata = {"format": "pt", "gptq_bits": "4", "gptq_group_size": "64"}
        self.assertEqual(self.decoded(checkpoint(encode(GPTQ.stored, metadata))), GPTQ.dense)

    def test_a_model_config_that_looks_like_a_side_file(self):
        config = FP8_CONFIG | {"producer": "someone", "dtype": "float16"}
        dest = self.convert(self.folder(checkpoint(scaled(), config)))
        self.assertEqual(load(dest)["a.weight"].dtype, "F16")

    def test_conv1d_in_a_wrapped_model(self):
        stored, dense, config = layouts.gptq(4, shuffled=True, conv1d=True)
        config |= {"model_type": "vision-encoder-decoder", "decoder": {"model_type": "gpt2"}}
        self.assertEqual(self.decoded(checkpoint(stored, config)), dense)

    def test_a_padded_head_under_a_stale_outer_vocabulary(self):
        stored, dense, config = layouts.exl2(vocabulary=41)
        config |= {"vocab_size": 1000, "text_config": {"vocab_size": 41}}
        self.assertEqual(self.decoded(checkpoint(stored, config)), dense)

    def test_a_dense_group_among_quantized_ones(self):
        config = with_groups(ASYMMETRIC.config, plain={"format": "dense", **FP8_GROUP})
        files = checkpoint(ASYMMETRIC.stored | scaled() | {"a.weight": ONE}, config)
        self.assertEqual(self.decoded(files), ASYMMETRIC.dense | {"a.weight": ONE})

    def test_compressed_tensors_under_its_first_name(self):
        settings = ASYMMETRIC.config["quantization_config"] | {"quant_method": "sparseml"}
        files = altered(ASYMMETRIC, {"quantization_config": settings})
        self.assertEqual(self.decoded(files), ASYMMETRIC.dense)

    def test_stacked_experts_with_the_shape_of_one_and_a_scale_each(self):
        q, scales = layouts.integers(2 * 3, 16, 16), [0.5, 3]
        tensors = {
            "p.weight_packed": layouts.along_rows(q, 4, shape=[2, 3, 2]),
            "p.weight_shape": tensor("I64", [2], [3, 16]),
            "p.weight_scale": tensor("F32", [2, 1, 1], scales),
        }
        config = layouts.compressed_tensors("pack-quantized", num_bits=4, type="int")
        expected = layouts.dense([2, 3, 16], lambda e, r, c: (q[3 * e + r][c] - 8) * scales[e])
        self.assertEqual(self.decoded(checkpoint(tensors, config)), {"p.weight": expected})

    def test_modelopt_groups_do_not_displace_the_default_block(self):
        group = {"weights": {"num_bits": 8, "type": "float", "group_size": 32}}
        config = quantized_by("modelopt", quant_algo="MIXED_PRECISION", config_groups={"g": group})
        tensors = {"a.weight": fp8([130, 64]), "a.weight_scale": tensor("F32", [2, 1], [1, 2])}
        expected = layouts.dense([130, 64], lambda r, _: 1 + r // 128)
        self.assertEqual(self.decoded(checkpoint(tensors, config)), {"a.weight": expected})

    def test_a_padded_expert_has_a_width_of_its_own(self):
        stored, dense, _ = layouts.exl2(vocabulary=41)
        config = {"model_type": "qwen3_moe", "intermediate_size": 60, "moe_intermediate_size": 41}
        stored = {k.replace("lm_head", "mlp.experts.0.up_proj"): v for k, v in stored.items()}
        found = self.decoded(checkpoint(stored, config))
        self.assertEqual(list(found.values()), list(dense.values()))

    def test_vectors_named_like_activation_scales_stay(self):
        names = ("attn.q_scale", "block.output_scale", "mixer.conv_input_scale")
        kept = dict.fromkeys(names, filled("F32", [8]))
        found = self.decoded(checkpoint(scaled() | kept, quantized_by("fp8")))
        self.assertEqual(found.keys(), {"a.weight", *kept})


class Flags(DecodingTest):
    def test_a_pair_keeps_the_layout_that_was_detected(self):
        layout = layouts.mxfp8(comfy=True)
        found = self.decoded(altered(layout), "--scale", "p.weight=p.weight_scale")
        self.assertEqual(found, layout.dense)

    def test_a_pattern_passes_over_norms(self):
        files = checkpoint({"x.w": fp8(), "gain.x": filled("F32", [], 3), "norm.w": fp8([2])})
        found = self.decoded(files, "--scale", "*.w=gain.*")
        self.assertEqual(found, {"x.w": filled("F32", [2, 2], 3), "norm.w": filled("F32", [2])})

    def test_only_scales_come_from_another_file(self):
        extra = self.folder({"s.safetensors": {"p.weight": ONE, "scaled_fp8": fp8([0])}})
        flags = ("--scales-from", extra / "s.safetensors")
        self.assertEqual(self.decoded(altered(GPTQ), *flags), GPTQ.dense)
        self.refuse(
            self.folder(checkpoint(scaled() | {"b.weight": fp8()})), "missing-scale", *flags
        )

    def test_block_size_overrides_the_config(self):
        layout = layouts.scaled_fp8("weight_scale_inv", (8, 16), FP8_CONFIG)
        self.refuse(self.folder(altered(layout)), "scale-shape")
        self.assertEqual(self.decoded(altered(layout), "--block-size", "8X16"), layout.dense)

    def test_blocks_are_128_square_by_default(self):
        grid = tensor("F32", [2, 2], [1, 2, 3, 4])
        found = self.decoded(checkpoint({"a.weight": fp8([130, 200]), "a.weight_scale_inv": grid}))
        expected = layouts.dense([130, 200], lambda r, c: 1 + r // 128 * 2 + c // 128)
        self.assertEqual(found, {"a.weight": expected})

    def test_explicit_pairs(self):
        files = checkpoint({"x.w": fp8(), "gain.x": filled("F32", [], 3)})
        self.assertEqual(
            self.decoded(files, "--scale", "*.w=gain.*"), {"x.w": filled("F32", [2, 2], 3)}
        )
        self.refuse(self.folder(files), "no-match", "--scale", "y.w=gain.x", status=2)

    def test_scales_from_another_file(self):
        extra = self.folder({"s.safetensors": {"a.weight_scale": filled("F32", [], 3), "b": ONE}})
        found = self.decoded(
            checkpoint({"a.weight": fp8()}), "--scales-from", extra / "s.safetensors"
        )
        self.assertEqual(found, {"a.weight": filled("F32", [2, 2], 3)})

    def test_no_detect(self):
        found = self.decoded(checkpoint(scaled()), "--no-detect", "--allow", "missing-scale")
        self.assertEqual(found, scaled() | {"a.weight": ONE})

    def test_unscaled_fp8_is_cast(self):
        plain = checkpoint({"a.weight": fp8()})
        self.assertEqual(self.decoded(plain, warning="unscaled-fp8"), {"a.weight": ONE})
        declared = plain | {"config.json": FP8_CONFIG}
        self.assertEqual(self.decoded(declared, "--allow", "missing-scale"), {"a.weight": ONE})
        comfy = checkpoint(scaled() | {"b.weight": fp8(), "scaled_fp8": fp8([0])})
        self.assertEqual(
            self.decoded(comfy), {"a.weight": filled("F32", [2, 2], 2), "b.weight": ONE}
        )

    def test_activation_scales_go_and_lookalikes_stay(self):
        gone = dict.fromkeys(("a.input_scale", "l.self_attn.k_scale"), filled("F32", []))
        kept = dict.fromkeys(("norm.scale", "hc_attn_scale", "router.per_expert_scale"), ONE)
        self.assertEqual(
            self.decoded(checkpoint(scaled() | gone | kept)).keys(), {"a.weight", *kept}
        )
        self.assertEqual(self.decoded(checkpoint(gone | kept)), gone | kept)

    def test_scales_of_weights_stored_dense_are_dropped(self):
        config = layouts.compressed_tensors("dense", num_bits=8, type="float")
        files = checkpoint(scaled() | {"a.weight": ONE}, config)
        self.assertEqual(self.decoded(files), {"a.weight": ONE})

    def test_a_real_gptq_bias_stays(self):
        bias = tensor("F16", [64], [0] * 63 + [1])
        self.assertEqual(self.decoded(altered(GPTQ, bias=bias))["p.bias"].values(), bias.values())

    def test_assume_gptq(self):
        source = self.folder(
            altered(
                GPTQ,
                {},
                qzeros=layouts.along_rows([[8] * 64] * 3, 4),
                g_idx=tensor("I32", [160], (i // 64 for i in range(160))),
            )
        )
        self.assertIn(
            "--assume", self.refuse(source, "ambiguous-layout").finding("ambiguous-layout")
        )
        self.unquant("validate", source, warning="ambiguous-layout")
        v2 = layouts.gptq(4, "gptq_v2", shuffled=True)
        self.assertEqual(self.decoded(altered(v2, {}), "--assume", "gptq=v2"), v2.dense)

    def test_assume_nvfp4(self):
        layout = layouts.nvfp4("unknown")
        self.refuse(self.folder(altered(layout)), "ambiguous-layout")
        self.assertEqual(self.decoded(altered(layout), "--assume", "nvfp4=modelopt"), layout.dense)
        self.assertNotEqual(self.decoded(altered(layout), "--assume", "nvfp4=comfy"), layout.dense)


class Numbers(ProgramTest):
    def cast(self, dtype, values, *flags, **expected):
        source = self.folder(checkpoint({"t": tensor(dtype, [len(values)], values)}))
        return load(self.convert(source, *flags, **expected))["t"].values()

    def test_ties_go_to_even(self):
        found = self.cast("F32", [1 + 2**-8, 1 + 3 * 2**-8, 2**-134, 3 * 2**-134], "--dtype=bf16")
        self.assertEqual(found, [1, 1 + 2**-6, 0, 2**-132])
        found = self.cast("F32", [2049, 2051, 65519, 2**-25, 3 * 2**-25], "--dtype=fp16")
        self.assertEqual(found, [2048, 2052, 65504, 0, 2**-23])

    def test_f64_rounds_through_f32(self):
        self.assertEqual(self.cast("F64", [1 + 2**-8 + 2**-40], "--dtype=bf16"), [1])

    def test_overflow(self):
        values, flags = [65520, -1e9, 1], ("--dtype=fp16", "--on-overflow")
        source = self.folder(checkpoint({"t": tensor("F32", [3], values)}))
        self.assertIn(
            "--on-overflow", self.refuse(source, "overflow", flags[0]).finding("overflow")
        )
        for choice, limit in (("saturate", 65504), ("inf", math.inf)):
            found = self.cast("F32", values, *flags, choice, warning="out-of-range")
            self.assertEqual(found, [limit, -limit, 1])

    def test_stored_infinities_and_nans_are_carried_over(self):
        flags = ("--dtype=fp16", "--on-overflow=saturate")
        found = self.cast("F32", [-math.inf, math.nan, -0.0], *flags, warning="non-finite")
        self.assertEqual(repr(found), "[-inf, nan, -0.0]")
        dest = self.convert(self.folder(checkpoint(scaled(code=0x7F))), warning="non-finite")
        self.assertTrue(all(map(math.isnan, load(dest)["a.weight"].values())))
