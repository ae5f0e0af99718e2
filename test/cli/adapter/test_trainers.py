"""The names and orders in which other trainers save what peft defines."""

from cli.adapter.lora import AdapterTest, delta_of, merged, product, rows_of, turned

EXPERTS = "model.layers.0.mlp.experts"
DOWN = f"{EXPERTS}.down_proj"


class Names(AdapterTest):
    def test_prefixes_that_classes_add(self):
        for stored, saved in (
            ("backbone.layers.0.q", "model.layers.0.q"),
            ("blocks.0.q", "diffusion_model.blocks.0.q"),
            ("model.diffusion_model.blocks.0.q", "diffusion_model.blocks.0.q"),
        ):
            weight, tensors = self.noise(2, 4), self.pair(saved, 2, 4)
            expected = {f"{stored}.weight": merged(weight, delta_of(tensors, saved))}
            base = self.base({f"{stored}.weight": weight})
            self.assert_merges(base, self.adapter(tensors), expected)

    def test_one_tower_is_not_another(self):
        base = self.base({"text_model.encoder.q.weight": self.noise(2, 4)})
        self.assert_refused(base, self.adapter(self.pair("vision_model.encoder.q", 2, 4)))

    def test_state_that_serves_only_training(self):
        weight, tensors = self.noise(2, 4), self.pair("q", 2, 4)
        expected = {"q.weight": merged(weight, delta_of(tensors, "q"))}
        adapter = self.adapter(tensors | {"q.lora_velora_embed": self.noise(4)})
        self.assert_merges(self.base({"q.weight": weight}), adapter, expected)


class Experts(AdapterTest):
    def setUp(self):
        super().setUp()
        self.stack = self.noise(2 * 5, 4)
        self.factors = self.pair(EXPERTS, 5, 4, rank=6)

    def model(self, **config):
        return self.base({DOWN: self.stack._replace(shape=[2, 5, 4])}, **config)

    def with_deltas(self, deltas):
        rows = [row for delta in deltas for row in delta]
        return {DOWN: merged(self.stack, rows)._replace(shape=[2, 5, 4])}

    def deltas(self, grouped):
        a, b = (rows_of(self.factors[f"{EXPERTS}.lora_{x}.weight"]) for x in "AB")
        own = [slice(0, 3), slice(3, 6)]
        columns = own if grouped else [slice(0, 6, 2), slice(1, 6, 2)]
        return [product([row[columns[e]] for row in b], a[own[e]]) for e in range(2)]

    def test_the_order_of_unsloths_columns(self):
        grouped = {"lora_B_layout": "grouped_by_expert"}
        named = {"unsloth_fused_expert_lora": {"parameters": {"down_proj": grouped}}}
        unmarked = {"auto_mapping": {"unsloth_fixed": True}}
        for settings, model_type, is_grouped in (
            (grouped, "other", True),
            ({"auto_mapping": grouped}, "other", True),
            (named | {"lora_B_layout": "rank_major"}, "other", True),
            (unmarked, "qwen3_moe", True),
            (unmarked, "other", False),
            (unmarked | {"lora_B_layout": "rank_major"}, "qwen3_moe", False),
        ):
            with self.subTest(settings=settings, model_type=model_type):
                adapter = self.adapter(self.factors, target_parameters=["down_proj"], **settings)
                expected = self.with_deltas(self.deltas(is_grouped))
                self.assert_merges(self.model(model_type=model_type), adapter, expected)

    def test_an_order_that_is_not_known(self):
        adapter = self.adapter(self.factors, target_parameters=["down_proj"], lora_B_layout="mixed")
        self.assert_refused(self.model(), adapter, "lora_B_layout", "mixed")

    def test_a_linear_layer_for_each_expert(self):
        modules = [f"{DOWN}s.{e}" for e in range(2)]
        tensors = self.pair(modules[0], 4, 5) | self.pair(modules[1], 4, 5)
        expected = self.with_deltas(turned(delta_of(tensors, module)) for module in modules)
        self.assert_merges(self.model(model_type="gpt_oss"), self.adapter(tensors), expected)

    def test_experts_without_a_gate(self):
        stored = {f"{EXPERTS}.{e}.up_proj.weight": self.noise(5, 4) for e in range(2)}
        pairs = zip(stored.items(), self.deltas(False), strict=True)
        expected = {name: merged(weight, delta) for (name, weight), delta in pairs}
        adapter = self.adapter(self.factors, target_parameters=["experts.up_proj"])
        self.assert_merges(self.base(stored), adapter, expected)
