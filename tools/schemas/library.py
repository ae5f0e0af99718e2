"""What torch, transformers and diffusers do that is modelled here, and not traced."""

import functools
import inspect
import re
import types
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from functions import STAND_INS, call_container_method, stands_in_for
from objects import FILE, SELF, ConfigClass, Method, Super, fields_of
from torch import nn
from torch.nn.modules import utils as module_utils
from tracer import Closure, Tracer
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.configuration_utils import remap_legacy_layer_types
from values import (
    ABSENT,
    Choice,
    Config,
    Formula,
    Guards,
    Instance,
    Items,
    Mount,
    Range,
    Record,
    Spread,
    Tensor,
    formula,
    is_plain,
    lower,
    unknown,
)

# Only code that builds modules and configs is traced. Any other call has an unknown result.
TRACED_MODULES = (
    "diffusers.models.",
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.backbone_utils",
    "transformers.configuration_utils",
    "transformers.modeling_layers",
    "transformers.models.",
    "transformers.pytorch_utils",
)
UNTRACED_MODULES = (
    "torch.nn.modules.container",
    "torch.nn.modules.module",
    "transformers.models.auto",
)
# These read files, turn a config back into a dict, or give tensors their first values.
UNTRACED_NAMES = re.compile(
    r"from_pretrained|get_config_dict|to_(diff_)?dict|_?reset_parameters|_?init_weights"
)

KEEPS_SHAPE = ("clone", "contiguous", "cos", "detach", "exp", "float", "log", "sin", "sqrt", "to")

# Where a model keeps what its loader does besides building modules.
TIES, OPTIONAL = "<ties>", "<optional>"


class LibraryTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.refusals: list[tuple[Guards, str]] = []
        self.mounts: tuple[Mount, ...] = ()  # Those whose constructors are running.

    def refuse(self, reason: str) -> None:
        # A mounted model has its refusals in its own row.
        if not self.mounts:
            self.refusals.append((self.guards, reason))

    def note_change(self, module: Instance) -> None:
        for mount in module.inside:
            mount.is_intact &= mount in self.mounts

    def item_of_table(self, table: Mapping[Any, Any], key: Any) -> Any:
        if table is CONFIG_MAPPING:
            return table[key] if isinstance(key, str) else ConfigClass(key)
        if table is ACT2FN:
            return self.activation(key)
        return self.adopt(table[key]) if is_plain(key) else unknown()

    def activation(self, name: Any) -> Any:
        """The few activations that have weights are left out, like any part that is unknown."""
        is_known = isinstance(name, str) or formula("in", name, formula("activations"))
        self.either(is_known, lambda: None, lambda: self.refuse("the activation is unknown"))
        return self.new_instance(nn.Identity)

    def call(self, function: Any, arguments: list[Any], keywords: Record | None = None) -> Any:
        named = keywords or Record(self.guards)
        return self.each(function, lambda each: self.call_one(each, arguments, named))

    def call_one(self, function: Any, arguments: list[Any], keywords: Record) -> Any:
        match function:
            case Closure():
                return self.trace(function, arguments, keywords)
            case Method():
                return self.call(function.function, [function.owner, *arguments], keywords)
            case types.MethodType():
                return self.call(function.__func__, [function.__self__, *arguments], keywords)
            case functools.partial():
                named = Record(self.guards, function.keywords | keywords.entries, keywords.base)
                return self.call(function.args[0], [*function.args[1:], *arguments], named)
            case ConfigClass():
                return Config(self.guards, formula("new", function.model_type, keywords), None)
        if inspect.isclass(function) and issubclass(function, PreTrainedConfig):
            return Config(self.guards, formula("new", function.__name__, keywords), function)
        if not callable(function):
            return unknown()
        function = function if inspect.isclass(function) else inspect.unwrap(function)
        if getattr(function, "__qualname__", "").startswith("use_kernelized_func."):
            wrapped = inspect.getclosurevars(function).nonlocals["orig_init"]
            return self.call(wrapped, arguments, keywords)
        if function is BUILD_CONFIG:
            return finish_config(self, arguments[0], keywords)
        if function in STAND_INS:
            return STAND_INS[function](self, *arguments, **keywords.entries)
        module = getattr(function, "__module__", None) or ""
        if inspect.isclass(function) and module.startswith(TRACED_MODULES):
            return self.construct(function, arguments, keywords)
        is_traced = module.startswith(TRACED_MODULES) and not module.startswith(UNTRACED_MODULES)
        if (
            is_traced
            and inspect.isfunction(function)
            and not UNTRACED_NAMES.match(function.__name__)
        ):
            return self.trace(function, arguments, keywords)
        return unknown()

    def call_method(self, owner: Any, name: str, arguments: list[Any], keywords: Record) -> Any:
        if isinstance(owner, str) and is_plain(tuple(arguments)):
            return self.adopt(getattr(owner, name)(*arguments)), owner
        if isinstance(owner, Tensor):
            keeps_shape = name in KEEPS_SHAPE or (name.endswith("_") and "sque" not in name)
            is_size = name == "size" and not arguments
            return Tensor(
                owner.shape
            ) if keeps_shape else owner.shape if is_size else unknown(), owner
        if name == "__setattr__":
            target = owner.owner if isinstance(owner, Super) else owner
            return self.call(setattr, [target, *arguments]), owner
        # A method of a model whose class is not known may change its modules.
        if isinstance(owner, Instance) and not owner.cls and not hasattr(PreTrainedModel, name):
            self.note_change(owner)
        is_open_config = isinstance(owner, Formula) or (isinstance(owner, Config) and not owner.cls)
        if is_open_config and name == "get_text_config":
            return self.otherwise(self.attribute(owner, "text_config"), owner), owner
        if isinstance(owner, Formula | Items | Record | Range | tuple | str | Mapping):
            return call_container_method(
                self, owner, name, arguments or [keywords][: name == "update"]
            )
        return self.call(self.attribute(owner, name), arguments, keywords), owner

    def new_instance(self, cls: Any) -> Instance:
        return Instance(self.guards, cls, self.new_items(), self.new_items(), self.mounts)

    def construct(self, cls: Any, arguments: list[Any], keywords: Record) -> Instance:
        outer = self.mounts
        given = [*arguments, *keywords.entries.values()]
        mount = None
        if issubclass(cls, PreTrainedModel) and self.frames and len(given) == 1:
            mount = Mount(cls, lower(given[0]))
            self.mounts += (mount,)
        try:
            instance = self.new_instance(cls)
            instance.mount = mount
            self.call(self.attribute(instance, "__init__"), arguments, keywords)
        finally:
            self.mounts = outer
        return instance


# Tensors


@stands_in_for(torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
def new_tensor(tracer: Tracer, *sizes: Any, size: Any = None, **_: Any) -> Any:
    sizes = sizes if size is None else (size,)
    if len(sizes) != 1 or isinstance(sizes[0], Spread):
        return Tensor(tracer.sequence(list(sizes)))
    is_shape = tracer.is_kind(sizes[0], "l")
    return Tensor(tracer.either(is_shape, lambda: sizes[0], lambda: sizes))


@stands_in_for(torch.normal)
def drawn(tracer: Tracer, *_: Any, size: Any = None, **__: Any) -> Any:
    return Tensor(unknown() if size is None else size)


@stands_in_for(torch.full)
def filled(tracer: Tracer, size: Any, *_: Any, **__: Any) -> Any:
    return Tensor(size)


@stands_in_for(torch.arange)
def counting(tracer: Tracer, *bounds: Any, **_: Any) -> Any:
    return Tensor((tracer.length(tracer.call(range, list(bounds))),) if bounds else unknown())


@stands_in_for(torch.tensor)
def literal(tracer: Tracer, data: Any, **_: Any) -> Any:
    items = tracer.fixed(data)
    if items is not None and all(isinstance(item, int | float) for item in items):
        return Tensor((len(items),))
    return Tensor(tracer.either(tracer.is_kind(data, "bif"), tuple, unknown))


@stands_in_for(torch.log, torch.exp, torch.zeros_like, torch.ones_like, torch.empty_like)
def same_shape(tracer: Tracer, tensor: Any, **_: Any) -> Any:
    return Tensor(shape_of(tracer, tensor))


def shape_of(tracer: Tracer, tensor: Any) -> Any:
    return tracer.each(tensor, lambda each: each.shape if isinstance(each, Tensor) else unknown())


@stands_in_for(torch.Tensor, torch.FloatTensor)
def sized(tracer: Tracer, *sizes: Any) -> Any:
    """Given a list instead of sizes, these take it for the values."""
    return Tensor(tracer.either(tracer.is_kind(sizes[0], "i"), lambda: sizes, unknown))


@stands_in_for(nn.Parameter)
def parameter(tracer: Tracer, data: Any, requires_grad: Any = True) -> Any:
    return Tensor(shape_of(tracer, data), is_stored=True)


@stands_in_for(nn.Buffer)
def buffer(tracer: Tracer, data: Any, persistent: Any = True) -> Any:
    return tracer.either(
        tracer.is_kind(data, "n") if not isinstance(data, Formula) else False,
        lambda: None,
        lambda: tracer.either(persistent, lambda: parameter(tracer, data), lambda: data),
    )


def repeated(count: int, tracer: Tracer, value: Any) -> Any:
    return tracer.either(tracer.is_kind(value, "l"), lambda: value, lambda: (value,) * count)


for _count, _function in enumerate(("_single", "_pair", "_triple"), 1):
    STAND_INS[getattr(module_utils, _function)] = functools.partial(repeated, _count)


# Modules


@stands_in_for(nn.Module.register_buffer)
def register_buffer(
    tracer: Tracer, module: Any, name: Any, tensor: Any, persistent: Any = True
) -> None:
    tracer.call(setattr, [module, name, buffer(tracer, tensor, persistent)])


@stands_in_for(nn.Module.register_parameter, nn.Module.add_module, nn.Module.register_module)
def register(tracer: Tracer, owner: Any, name: Any, *member: Any, **named: Any) -> None:
    tracer.call(setattr, [owner, name, *member, *named.values()])


@stands_in_for(nn.Module.to, nn.Module.float, nn.Module.eval, nn.Module.requires_grad_)
def unchanged(tracer: Tracer, module: Any, *_: Any, **__: Any) -> Any:
    return module


@stands_in_for(nn.ModuleList.append, nn.Sequential.append, nn.ParameterList.append)
def append_module(tracer: LibraryTracer, owner: Instance, module: Any) -> None:
    tracer.note_change(owner)
    tracer.append(owner.numbered, module)


@stands_in_for(nn.ModuleList.__init__, nn.ModuleList.extend, nn.ParameterList.__init__)
def extend_modules(tracer: Tracer, owner: Instance, modules: Any = None) -> None:
    if modules is not None:
        tracer.extend(owner.numbered, modules)


@stands_in_for(nn.ModuleList.insert)
def insert_module(tracer: Tracer, owner: Instance, *_: Any) -> None:
    owner.numbered.entries = [((), Spread(unknown()))]


@stands_in_for(nn.ModuleDict.__init__, nn.ModuleDict.update, nn.ParameterDict.__init__)
def name_modules(tracer: Tracer, owner: Instance, modules: Any = None) -> None:
    if isinstance(modules, Record):
        for name, module in modules.entries.items():
            tracer.set_attribute(owner, name, module)
    elif modules is not None:
        tracer.extend(owner.named, modules)


@stands_in_for(nn.Sequential.__init__)
def sequence_modules(tracer: Tracer, owner: Instance, *modules: Any) -> None:
    if len(modules) == 1 and isinstance(modules[0], Record | Items):
        name_modules(tracer, owner, modules[0])
    else:
        tracer.extend(owner.numbered, tracer.new_items(modules))


@stands_in_for(nn.utils.weight_norm, nn.utils.parametrizations.weight_norm)
def weight_norm(tracer: LibraryTracer, module: Any, name: str = "weight", dim: Any = 0) -> Any:
    def split(each: Any) -> None:
        direction = tracer.attribute(each, name)
        holder, parts = tracer.new_instance(nn.Module), tracer.new_instance(nn.Module)
        parts.entries = {"original0": Tensor(unknown(), is_stored=True), "original1": direction}
        holder.entries[name] = parts
        tracer.set_attribute(each, name, None)
        tracer.set_attribute(each, "parametrizations", holder)

    tracer.each(module, split)
    return module


# Models


@stands_in_for(inspect.unwrap(PreTrainedModel.__init__))
def start_model(tracer: Tracer, model: Instance, config: Any, *_: Any, **__: Any) -> None:
    tracer.set_attribute(model, "config", config)


@stands_in_for(PreTrainedModel.post_init)
def finish_model(tracer: Tracer, model: Instance) -> None:
    config = tracer.attribute(model, "config")
    model.entries[TIES] = tracer.either(
        tracer.call(getattr, [config, "tie_word_embeddings", False]),
        lambda: tracer.attribute(model, "_tied_weights_keys"),
        lambda: None,
    )
    model.entries[OPTIONAL] = tuple(
        tracer.attribute(model, name)
        for name in ("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save")
    )


@stands_in_for(inspect.unwrap(PreTrainedModel._from_config.__func__))
def from_config(tracer: Tracer, cls: Any, config: Any, **keywords: Any) -> Any:
    return tracer.call(cls, [config], Record(tracer.guards, for_constructor(keywords)))


def for_constructor(keywords: dict[str, Any]) -> dict[str, Any]:
    of_loader = ("dtype", "_implementation", "trust_remote_code")
    return {name: value for name, value in keywords.items() if not name.endswith(of_loader)}


def from_any_config(tracer: LibraryTracer, auto: Any, config: Any, **keywords: Any) -> Any:
    def of_one(each: Any) -> Any:
        if isinstance(each, Config) and each.cls in auto._model_mapping:
            return from_config(tracer, first_of(auto._model_mapping[each.cls]), each, **keywords)
        model = tracer.new_instance(None)
        model.entries["config"] = each
        model.mount = Mount(auto, lower(each))
        model.inside += (model.mount,)
        # Its row is for the model that the constructor builds from a config alone.
        return Choice(unknown(), model, None) if for_constructor(keywords) else model

    return tracer.each(config, of_one)


def first_of(classes: Any) -> Any:
    return classes[0] if isinstance(classes, tuple) else classes


AUTO_CLASSES = {
    name: getattr(transformers, name)
    for name in dir(transformers)
    if name.startswith("AutoModel") or name == "AutoBackbone"
}
for _auto in AUTO_CLASSES.values():
    STAND_INS[inspect.unwrap(_auto.from_config.__func__)] = from_any_config


# Configs

BUILD_CONFIG = PreTrainedConfig.__post_init__


def new_config(tracer: Tracer, cls: Any) -> Config:
    """Builds a config from `FILE`, as its class does."""
    config = Config((), SELF, cls, arguments=Record((), base=FILE))
    tracer.call(tracer.attribute(config, "__post_init__"), [], config.arguments)
    return config


def finish_config(tracer: Tracer, config: Config, keywords: Record) -> None:
    cls = config.cls
    for name, spec in cls.sub_configs_defaults.items():
        tracer.set_attribute(config, name, sub_config(tracer, tracer.attribute(config, name), spec))
    # Rope settings are rewritten in many ways, and no stored tensor depends on them.
    if "rope_parameters" in fields_of(cls):
        config.entries["rope_parameters"] = unknown()

    # The keys that are no fields become attributes, also those that stand for a field.
    setters = [
        name
        for name, member in inspect.getmembers_static(cls)
        if isinstance(member, property) and member.fset and not hasattr(PreTrainedConfig, name)
    ]
    for name in dict.fromkeys([*keywords.entries, *config.entries, *cls.attribute_map, *setters]):
        if name in fields_of(cls) and name not in keywords.entries:
            continue
        value = tracer.item(keywords, name)
        if name == "per_layer_config" or (value is ABSENT and not hasattr(cls, name)):
            is_own = name not in config.entries and name not in cls.attribute_map
            config.entries |= {name: value} if is_own else {}
            continue
        tracer.either(
            tracer.is_kind(value, "a"),
            lambda: None,
            functools.partial(tracer.set_attribute, config, name, value),
        )
    if "layer_types" in fields_of(cls) or "layer_types" in {*cls.attribute_map, *config.entries}:
        types_given = tracer.attribute(config, "layer_types")
        tracer.either(
            tracer.is_kind(types_given, "l"),
            lambda: tracer.set_attribute(
                config, "layer_types", tracer.call(remap_legacy_layer_types, [types_given])
            ),
            lambda: None,
        )


def sub_config(tracer: Tracer, value: Any, spec: Any) -> Any:
    is_any_class = spec.config_class is AutoConfig

    def made_from(settings: Any) -> Config:
        if not is_any_class:
            return tracer.call(spec.config_class, [], Record(tracer.guards, base=settings))
        model_type = tracer.otherwise(tracer.item(settings, "model_type"), spec.model_type)
        return Config(tracer.guards, formula("new", model_type, settings), None)

    def of_one(each: Any) -> Any:
        default = lower(tracer.adopt(spec.init_kwargs))
        return tracer.either(
            tracer.is_kind(each, "d"),
            lambda: made_from(lower(each)),
            lambda: tracer.either(
                tracer.is_kind(each, "n") if not spec.optional else False,
                lambda: made_from(default),
                lambda: each,
            ),
        )

    return tracer.each(value, of_one)
