"""Checkpoints whose tensors are in pieces: DCP, rank files, ZeRO, and pieces of safetensors."""

import itertools
import json
import random
import resource

from cli.llama import CONFIG, TENSORS, llama
from cli.remote.hub_test import SOURCE, HubTest
from cli.training.saved import (
    box,
    counting,
    distributed,
    dtensor,
    in_column_order,
    placement,
    saved,
    state_dict,
    whole,
    zero,
)
from support.folders import contents
from support.program import ProgramTest
from support.tensors import encode, load

MATRIX = counting(5, 3)
ROWS = [((0, 0), (3, 3)), ((3, 0), (2, 3))]
PARAMETERS = {"a": MATRIX, "b": counting(1, start=20), "c": counting(2, 2, 2, start=30)}


def random_tiling(chance, origin, shape, cuts):
    if cuts == 0 or not shape:
        return [(tuple(origin), tuple(shape))]
    axis = chance.randrange(len(shape))
    at = chance.randint(0, shape[axis])
    first, rest, moved = list(shape), list(shape), list(origin)
    first[axis], rest[axis], moved[axis] = at, shape[axis] - at, origin[axis] + at
    halves = ((moved, rest), (origin, first))
    return [
        each for half in halves if all(half[1]) for each in random_tiling(chance, *half, cuts - 1)
    ]


def rank_files(parts):
    return {
        f"model_world_size_{len(parts)}_rank_{rank}.pt": saved(part)
        for rank, part in enumerate(parts)
    }


def by_rows():
    cut = (placement("Shard", dim=0),)
    return [{"a": dtensor((5, 3), box(MATRIX, *ROWS[rank]), [rank], cut)} for rank in (0, 1)]


class DistributedCheckpoints(ProgramTest):
    def test_chunks_tile_a_tensor_in_any_way(self):
        chance = random.Random(2)
        tensors, chunks = {"matrix": MATRIX}, {("app", "matrix"): (MATRIX, ROWS)}
        for number in range(60):
            shape = [chance.randint(1, 7) for _ in range(chance.randint(0, 4))]
            values = tensors[f"t.{number}"] = counting(*shape, dtype=chance.choice(["F32", "I64"]))
            chunks["app", f"t.{number}"] = (
                values,
                random_tiling(chance, [0] * len(shape), shape, 3),
            )
        for store in (whole, in_column_order):
            source = self.folder(distributed(chunks, 3, store))
            for flags in ([], ["--chunk-rows=1"]):
                self.assertEqual(load(self.convert(source, *flags)), tensors)
            self.unquant("validate", source, "--deep")

    def test_large_column_shards_are_cast(self):
        values = counting(600, 700)
        chunks = [((0, 0), (600, 333)), ((0, 333), (600, 367))]
        source = self.folder(distributed({("a",): (values, chunks)}))
        self.assertEqual(load(self.convert(source)), {"a": values})
        narrowed = load(self.convert(source, "--dtype=bf16"))
        self.assertEqual(narrowed, {"a": counting(600, 700, dtype="BF16")})

    def test_the_optimizer_is_never_opened(self):
        def lose_moments(metadata):
            for index, place in metadata["storage_data"].items():
                if index.state["fqn"].startswith("optim"):
                    place.state["relative_path"] = "absent.distcp"

        chunks = {("model", "a"): (MATRIX, ROWS), ("optim", "a", "exp_avg"): (MATRIX, ROWS)}
        source = self.folder(distributed(chunks, edit=lose_moments))
        for given in (source, source / ".metadata", source / "__1_0.distcp"):
            self.assertEqual(load(self.convert(given)), {"a": MATRIX})
        self.unquant("validate", source, "--deep")

    def test_a_trainers_step_is_no_release_but_converts_to_one(self):
        chunks = {("model", n): (t, [([0] * len(t.shape), t.shape)]) for n, t in TENSORS.items()}
        files = llama()
        files.pop("model.safetensors")
        files |= {
            f"pytorch_model_fsdp_0/{name}": data for name, data in distributed(chunks).items()
        }
        source = self.folder(files | {"optimizer_0/__0_0.distcp": "moments"})
        self.unquant("validate", source, "--release", status=1, error="missing-index")
        dest = self.convert(source, "--strict")
        self.assertEqual((load(dest), contents(dest).keys()), (TENSORS, llama().keys()))

    def test_refusals(self):
        def files(chunks=ROWS, **place):
            def edit(metadata):
                list(metadata["storage_data"].values())[-1].state.update(place)

            return distributed({("a",): (MATRIX, chunks)}, edit=edit)

        for code, cause, damaged in (
            ("hole", "lack 6", files(ROWS[:1])),
            ("overlap", "'a'", files([ROWS[0], ((2, 0), (3, 3))])),
            ("overlap", "'a'", files([ROWS[0], ((2, 0), (2, 3))])),
            ("missing-shard", "__7_0", files(relative_path="__7_0.distcp")),
            ("missing-shard", ".metadata", {"__0_0.distcp": "data"}),
            ("unsafe-path", "../a", files(relative_path="../a.distcp")),
            ("truncated", "__1_0", files(offset=1)),
            (
                "bad-pickle",
                "different saves",
                files() | {"__1_0.distcp": saved(whole(counting(3, 2)))},
            ),
            ("unsupported", "compressed", files(transform_descriptors=["zstd"])),
            ("unsupported", "__0.metadata", {"__0_0.distcp": "data", "__0.metadata": "data"}),
        ):
            with self.subTest(code=code, cause=cause):
                self.assertIn(cause, self.refuse(self.folder(damaged), code).finding(code))


class RankFiles(ProgramTest):
    def test_a_mesh_of_two_axes(self):
        values = counting(7, 3)
        halves = [(0, 4), (4, 3)]
        quarters = {(0, 0): (0, 2), (1, 0): (2, 2), (0, 1): (4, 2), (1, 1): (6, 1)}
        rows, columns = placement("Shard", dim=0), placement("Shard", dim=-1)
        strided = placement("_StridedShard", dim=0, split_factor=2)
        parts = []
        for place in itertools.product((0, 1), (0, 1)):
            (top, height), (start, count) = halves[place[0]], quarters[place]
            pieces = {
                "grid": ((top, 2 * place[1]), (height, 2 - place[1]), (rows, columns)),
                "copies": ((top, 0), (height, 3), (rows, placement("Replicate"))),
                "strided": ((start, 0), (count, 3), (strided, rows)),
            }
            parts.append(state_dict({"plain": values}))
            for name, (origin, shape, cuts) in pieces.items():
                parts[-1][name] = dtensor((7, 3), box(values, origin, shape), place, cuts)
        output = load(self.convert(self.folder(rank_files(parts))))
        self.assertEqual(output, dict.fromkeys(parts[0], values))

    def test_side_files_come_from_their_subfolder(self):
        others = {"huggingface/tokenizer.json": {}, "fsdp_config.json": {}}
        others |= {"optim_world_size_2_rank_0.pt": "x", "extra_state_world_size_2_rank_0.pt": "x"}
        dest = self.convert(self.folder(rank_files(by_rows()) | others))
        self.assertEqual(contents(dest).keys(), {"model.safetensors", "tokenizer.json"})
        self.refuse(
            self.folder(rank_files(by_rows()) | {"huggingface/config.json": CONFIG}),
            "missing-weight",
        )

    def test_refusals(self):
        first, second = by_rows()
        partial = {"a": dtensor((5, 3), MATRIX, [0], (placement("Partial"),))}
        for code, files in (
            ("missing-shard", {"model_world_size_2_rank_0.pt": saved(first)}),
            ("bad-pickle", rank_files([first, state_dict({"a": MATRIX})])),
            ("hole", rank_files([second, second])),
            ("unsupported", rank_files([state_dict({"a": MATRIX})] * 2)),
            ("unsupported", rank_files([partial])),
            ("unsupported", {"pytorch_model.bin": saved(first)}),
            ("ambiguous-set", rank_files([first, second]) | rank_files([first])),
        ):
            with self.subTest(code):
                self.refuse(self.folder(files), code)


class DeepSpeed(ProgramTest):
    def test_masters_are_joined_and_other_floats_are_widened(self):
        buffers = {"mean": counting(2, dtype="BF16"), "steps": counting(1, dtype="I64")}
        expected = PARAMETERS | buffers | {"mean": counting(2), "head": MATRIX}
        for stage, ranks in itertools.product((2, 3), (1, 2, 11)):
            with self.subTest(stage=stage, ranks=ranks):
                step = zero(PARAMETERS, ranks, stage, buffers, shared_params={"head": "a"})
                files = {f"global_step9/{name}": data for name, data in step.items()}
                dest = self.convert(self.folder(files | {"latest": "\ufeffglobal_step9\r\n"}))
                self.assertEqual((load(dest), len(contents(dest))), (expected, 1))

    def test_more_ranks_than_descriptors(self):
        tensors = {"a": counting(40, 50), "b": counting(7)}
        source = self.folder(zero(tensors, 300, 3))
        dest = self.convert(source, limits={resource.RLIMIT_NOFILE: 256})
        self.assertEqual(load(dest), tensors)

    def test_refusals(self):
        good = zero(PARAMETERS, 2, 3)
        second = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
        for code, cause, files in (
            ("missing-shard", "rank 1 of 2", {k: v for k, v in good.items() if k != second}),
            ("hole", "'c'", good | {second: zero(PARAMETERS | {"c": counting(2)}, 2, 3)[second]}),
            (
                "bad-pickle",
                "more master",
                good | {second: zero(PARAMETERS, 1, 3)[second.replace("1", "0")]},
            ),
            ("hole", "frozen", zero(PARAMETERS, 2, 3, {"frozen": counting(0)})),
            ("unsupported", "mp_world_size", zero(PARAMETERS, 2, 2, mp_world_size=2)),
            ("unsupported", "layer_01", good | {"layer_01-model_states.pt": "x"}),
            ("unsafe-path", "../step", {"latest": "../step"}),
        ):
            with self.subTest(code=code, cause=cause):
                self.assertIn(cause, self.refuse(self.folder(files), code).finding(code))


class SafetensorsPieces(ProgramTest):
    def test_only_a_base_shows_that_the_last_is_there(self):
        files = {}
        for rank, (origin, shape) in enumerate(ROWS, 1):
            sharding = {"DCP_SHARDING_INFO": json.dumps({"a": {"saved_offsets": origin}})}
            name = f"shard-0000{rank}-model-00001-of-00001.safetensors"
            files[name] = encode({"a": box(MATRIX, origin, shape)}, sharding)
        source, base = self.folder(files), self.folder({"model.safetensors": {"a": MATRIX}})
        first, last = (source / name for name in files)
        self.unquant("validate", source, status=1, error="partial-tensors")
        self.refuse(source, "unstated-layout")
        for flag in ("--allow=unstated-layout", f"--like={base}"):
            dest = self.convert(source, flag)
            self.assertEqual(contents(dest), contents(self.convert(base)))
        self.refuse(first, "shape-differs", "--like", base)
        self.refuse(last, "hole", "--allow=unstated-layout")


class OnTheHub(HubTest):
    def test_every_container(self):
        for files in (
            {"pytorch_model.bin": saved(state_dict({"a": MATRIX}))},
            distributed({("a",): (MATRIX, ROWS)}),
            rank_files(by_rows()),
            zero({"a": MATRIX}, 2, 3),
        ):
            with self.subTest(next(iter(files))):
                self.publish(files)
                self.assertEqual(load(self.convert(SOURCE)), {"a": MATRIX})
