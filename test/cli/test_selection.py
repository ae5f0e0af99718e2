"""Converting only some of a checkpoint never writes an empty model in place of the rest."""

from cli.samples import ONE, checkpoint
from support.folders import contents
from support.program import ProgramTest
from support.tensors import filled, load

PIPELINE = {
    "model_index.json": {},
    "scheduler/scheduler_config.json": {},
    "text_encoder/config.json": {},
    "text_encoder/model.safetensors": {"a": ONE},
    "text_encoder/model.fp16.safetensors": {"a": ONE},
    "vae/config.json": {},
    "vae/extra/notes.txt": "",
    "vae/diffusion_pytorch_model.safetensors": {"b": ONE},
}


class Selection(ProgramTest):
    def test_a_set_with_nothing_selected_is_left_out_and_named(self):
        dest = self.vacant()
        outcome = self.unquant("convert", self.folder(PIPELINE), dest, "--include=text_encoder/*")
        gone = [name for name in PIPELINE if name.startswith("vae") or "fp16" in name]
        self.assertEqual(set(contents(dest)), set(PIPELINE) - set(gone))
        self.assertEqual(outcome.report["skipped"], ["text_encoder/model.fp16.safetensors", "vae/"])

    def test_redoing_one_component_spares_the_others(self):
        source = self.folder(PIPELINE)
        dest = self.convert(source)
        before = contents(dest)
        self.unquant("convert", source, dest, "--overwrite", "--include=vae/*", "--dtype=bf16")
        changed = [name for name, data in contents(dest).items() if data != before[name]]
        self.assertEqual(changed, ["vae/diffusion_pytorch_model.safetensors"])

    def test_one_selected_component_can_go_to_a_file(self):
        dest = self.vacant("vae.safetensors")
        self.unquant("convert", self.folder(PIPELINE), dest, "--include=vae/*")
        self.assertEqual(load(dest), {"b": ONE})

    def test_selecting_nothing_is_wrong_usage(self):
        self.refuse(self.folder(PIPELINE), "no-match", "--exclude=*", status=2)

    def test_a_checkpoint_that_has_no_tensors_still_converts(self):
        self.assertEqual(load(self.convert(self.folder(checkpoint({})))), {})


class NarrowedFloats(ProgramTest):
    BIAS = "layers.3.mlp.gate.e_score_correction_bias"

    def test_are_named_with_a_flag_that_keeps_them(self):
        source = self.folder(checkpoint({self.BIAS: filled("F32", [2]), "w": filled("F16", [8])}))
        outcome = self.unquant("convert", source, self.vacant(), "--dtype=bf16")
        glob = "*.mlp.gate.e_score_correction_bias"
        self.assertIn(f"--keep '{glob}'", outcome.finding("narrowed-f32"))
        kept = load(self.convert(source, "--dtype=bf16", "--keep", glob))
        self.assertEqual(kept[self.BIAS].dtype, "F32")

    def test_are_not_news_in_a_model_that_is_all_f32(self):
        source = self.folder(checkpoint({"w": filled("F32", [8])}))
        self.assertEqual(
            self.unquant("convert", source, self.vacant(), "--dtype=bf16").codes(), set()
        )
