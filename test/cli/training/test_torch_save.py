"""Files that torch.save wrote are read as data."""

import pickle
import random
import zipfile
from collections import OrderedDict

from cli.llama import CONFIG, TENSORS, llama
from cli.training.saved import (
    Call,
    Storage,
    counting,
    entries_of,
    gathered,
    in_column_order,
    saved,
    saved_in_older_form,
    state_dict,
    view,
    whole,
    zipped,
)
from support.folders import contents
from support.program import ProgramTest
from support.tensors import Tensor, filled, load

A, B = {"a.weight": counting(2, 3)}, {"a.weight": counting(2, 3, start=50)}
GOOD = entries_of(state_dict(A))


class SavedFile(ProgramTest):
    def file(self, data, name="step.pt"):
        return self.folder({name: data}) / name


class Forms(SavedFile):
    def test_both_forms_in_every_protocol(self):
        tensors = A | {"steps": counting(3, dtype="I64"), "half": counting(dtype="BF16", start=3)}
        for save in (saved, saved_in_older_form):
            for protocol in (2, 3, 4, 5):
                with self.subTest(save=save.__name__, protocol=protocol):
                    extras = {"x": [1.5, -(2**70), b"bytes", {1}, frozenset("a"), None]}
                    source = self.file(save({"model": state_dict(tensors)} | extras, protocol))
                    self.assertEqual(load(self.convert(source)), tensors)

    def test_views_have_any_strides(self):
        chance = random.Random(1)
        views, expected = {"matrix": whole(counting(1, 1))}, {"matrix": counting(1, 1)}
        for dtype in ("F32", "BF16", "I64", "U8"):
            values = counting(250, dtype=dtype)
            storage = Storage(dtype, values.data)
            for number in range(60):
                shape = [chance.randint(number > 3, 5) for _ in range(chance.randint(0, 4))]
                layout = (chance.randint(0, 9), shape, [chance.randint(0, 15) for _ in shape])
                views[f"{dtype}.{number}"] = view(storage, *layout)
                expected[f"{dtype}.{number}"] = gathered(values, *layout)
        source = self.file(saved(views))
        for flags in ([], ["--chunk-rows=1"], ["--max-memory=1MiB", "--threads=1"]):
            self.assertEqual(load(self.convert(source, *flags)), expected)

    def test_views_that_are_larger_than_a_read(self):
        tensors = {
            "transposed": counting(700, 450),
            "integers": counting(300, 500, dtype="I64"),
            "reversed": counting(3, 200, 400),
        }
        source = self.file(saved({name: in_column_order(each) for name, each in tensors.items()}))
        self.assertEqual(load(self.convert(source)), tensors)

    def test_formats_are_recognised_in_views(self):
        codes = Tensor("F8_E4M3", [2, 2], bytes([0x38, 0x40, 0x44, 0x48]))
        weights = {
            "a.weight": in_column_order(codes),
            "a.weight_scale": whole(filled("F32", [], 2)),
        }
        output = load(self.convert(self.file(saved(weights))))
        self.assertEqual(output["a.weight"].values(), [2, 4, 6, 8])

    def test_nothing_is_called(self):
        trace = self.vacant()
        source = self.file(saved({"model": state_dict(A), "x": Call("os.mkdir", (str(trace),))}))
        self.assertEqual(load(self.convert(source)), A)
        self.assertFalse(trace.exists())


class Folders(SavedFile):
    def test_a_model_gets_its_side_files_and_no_training_state(self):
        files = llama()
        files.pop("model.safetensors")
        state = dict.fromkeys(("optimizer.pt", "optim_0.pt", "meta.pt", "zero_to_fp32.py"), "x")
        source = self.folder(files | state | {"pytorch_model.bin": saved(state_dict(TENSORS))})
        self.unquant("validate", source, "--release")
        dest = self.convert(source)
        self.assertEqual((load(dest), contents(dest).keys()), (TENSORS, llama().keys()))

    def test_shards_and_their_index(self):
        names = [f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]
        index = "pytorch_model.bin.index.json"
        files = {index: {"metadata": {}, "weight_map": dict(zip("ab", names, strict=True))}}
        tensors = {"a": counting(2, 2), "b": counting(3)}
        files |= {
            file: saved({key: whole(tensors[key])}) for key, file in zip("ab", names, strict=True)
        }
        source = self.folder(files)
        for given in (source, source / index):
            dest = self.convert(given)
            self.assertEqual((load(dest), list(contents(dest))), (tensors, ["model.safetensors"]))
        self.refuse(
            self.folder(files | {"pytorch_model.bin": saved(state_dict(A))}), "ambiguous-set"
        )
        (source / names[1]).unlink()
        self.refuse(source, "missing-shard")

    def test_each_component_of_a_pipeline(self):
        pipeline = {
            "model_index.json": {"unet": ["diffusers", "X"], "text_encoder": ["transformers", "Y"]},
            "unet/diffusion_pytorch_model.bin": saved(state_dict(A)),
            "text_encoder/pytorch_model.bin": saved(state_dict(B)),
        }
        dest = self.convert(self.folder(pipeline))
        self.assertEqual(len(contents(dest)), 3)
        self.assertEqual(load(dest / "unet/diffusion_pytorch_model.safetensors"), A)
        self.assertEqual(load(dest / "text_encoder/model.safetensors"), B)

    def test_beside_safetensors_a_component_is_read_unless_it_is_only_copied(self):
        def pipeline(tensors):
            files = {"model_index.json": {"unet": ["diffusers", "X"]}, "vae/model.safetensors": A}
            return self.folder(
                files | {"unet/diffusion_pytorch_model.bin": saved(state_dict(tensors))}
            )

        source = pipeline(A)
        self.assertEqual(contents(self.convert(source)).keys(), contents(source).keys())
        self.unquant("diff", source, pipeline(B), status=1, error="values-differ")
        narrowed = load(self.convert(source, "--dtype=bf16") / "unet")
        self.assertEqual(narrowed, {"a.weight": counting(2, 3, dtype="BF16")})
        self.assertEqual(load(self.convert(source, "--like", pipeline(B)) / "unet"), A)

    def test_an_adapter_does_not_stand_in_for_the_model_beside_it(self):
        adapter = {"adapter_model.safetensors": A, "adapter_config.json": {}}
        source = self.folder(
            adapter | {"config.json": CONFIG, "pytorch_model.bin": saved(state_dict(TENSORS))}
        )
        for flags in ([], ["--like", self.folder(llama())]):
            dest = self.convert(source, *flags)
            self.assertEqual(load(dest), TENSORS | A)

    def test_a_model_is_held_to_its_config(self):
        self.refuse(
            self.folder({"config.json": CONFIG, "pytorch_model.bin": saved(state_dict(A))}),
            "missing-weight",
        )


class StateDicts(SavedFile):
    def test_the_only_one_is_taken_and_named(self):
        weights = state_dict(A) | {"_extra_state": "text"}
        moments = {"state": {0: state_dict(B)}, "param_groups": []}
        run = {"runs": [{"net": weights}], "adam": moments, "optimizer": state_dict(B)}
        dest = self.vacant()
        report = self.unquant("convert", self.file(saved(run)), dest).report
        self.assertEqual(
            (report["state_dict"], report["skipped"]), ("runs.0.net", ["_extra_state"])
        )
        self.assertEqual(load(dest), A)

    def test_the_user_chooses_among_several(self):
        source = self.file(saved({"model": state_dict(A), "ema.0": state_dict(B)}))
        self.assertIn("model, ema.0", self.refuse(source, "ambiguous-set").finding("ambiguous-set"))
        self.refuse(source, "no-match", "--state-dict=ema", status=2)
        dest = self.convert(source, "--state-dict=model")
        self.assertEqual(load(dest), A)
        self.refuse(dest, "no-match", "--state-dict=model", status=2)
        self.unquant("diff", source, dest, "--state-dict=ema.0", status=1, error="values-differ")
        self.unquant("convert", source, dest, "--state-dict=ema.0", "--overwrite")
        self.assertEqual(load(dest), B)

    def test_shared_and_circular_containers_are_searched_once(self):
        nest = [state_dict(A)]
        nest.append(nest)
        for _ in range(100):
            nest = [nest, nest]
        self.assertEqual(load(self.convert(self.file(saved(nest)))), A)


class Refusals(SavedFile):
    def test_each_names_its_cause(self):
        deep = [state_dict(A)]
        for _ in range(130):
            deep = [deep]
        small = Storage("F32", bytes(8))
        twice = GOOD["data.pkl"].replace(b"a.weight", b"b.weight")
        both = entries_of(OrderedDict(state_dict(A), **{"b.weight": whole(counting(1))}))
        for code, cause, data in (
            ("truncated", "no end", zipped(GOOD)[:-30]),
            ("truncated", "storage", saved_in_older_form(state_dict(A))[:-1]),
            ("truncated", "pickle", saved_in_older_form(state_dict(A))[:90]),
            ("not-safetensors", "zip", zipped({"a.txt": "text"})),
            ("not-safetensors", "pickle", pickle.dumps({"a": 1})),
            ("bad-pickle", "data/0", zipped({"data.pkl": GOOD["data.pkl"]})),
            ("bad-pickle", "reaches past", zipped(GOOD | {"data/0": bytes(20)})),
            ("bad-pickle", "reaches past", saved({"a": view(small, 0, [2, 2], [2**63 - 1, 1])})),
            ("bad-pickle", "no end", zipped({"data.pkl": GOOD["data.pkl"][:-1]})),
            ("bad-pickle", "operands", zipped({"data.pkl": b"\x80\x02R."})),
            ("bad-checksum", "data.pkl", zipped(GOOD).replace(GOOD["data.pkl"], twice)),
            (
                "duplicate-key",
                "twice",
                zipped(both | {"data.pkl": both["data.pkl"].replace(b"b.w", b"a.w")}),
            ),
            ("limit-exceeded", "memo", zipped({"data.pkl": b"\x80\x02Nr\xff\xff\xff\x7f."})),
            ("limit-exceeded", "deep", saved(deep)),
            ("limit-exceeded", "far more", saved({"a": view(small, 0, [2**30, 2**30], [0, 0])})),
            ("unsupported", "TorchScript", zipped(GOOD | {"constants.pkl": ""})),
            ("unsupported", "compressed", zipped(GOOD, zipfile.ZIP_DEFLATED)),
            ("unsupported", "big-endian", zipped(GOOD | {"byteorder": "big"})),
            ("unsupported", "Linear", saved(Call("torch.nn.Linear", (), state_dict(A)))),
        ):
            with self.subTest(code=code, cause=cause):
                source = self.file(data)
                self.assertIn(cause, self.refuse(source, code).finding(code))
                self.unquant("validate", source, status=1, error=code)

    def test_a_tensor_that_cannot_be_read_must_be_excluded(self):
        negated = whole(counting(2))
        negated.arguments += ({"neg": True},)
        for odd in (
            Call("torch._utils._rebuild_sparse_tensor", ("coo", ())),
            whole(Tensor("C128", [1], bytes(16))),
            negated,
        ):
            source = self.file(saved(state_dict(A) | {"odd": odd}))
            self.assertIn("odd", self.refuse(source, "unsupported").finding("unsupported"))
            self.assertEqual(load(self.convert(source, "--exclude=odd")), A)

    def test_a_deep_check_holds_storages_to_their_checksums(self):
        source = self.file(zipped(GOOD).replace(A["a.weight"].data, B["a.weight"].data))
        self.unquant("validate", source)
        self.unquant("validate", source, "--deep", status=1, error="bad-checksum")
