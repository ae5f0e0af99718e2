"""Writes what PyTorch and DeepSpeed write, with the standard library alone."""

import io
import itertools
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field

from support.tensors import Tensor, tensor

STORAGES = {"F32": "FloatStorage", "BF16": "BFloat16Storage", "I64": "LongStorage"}
STORAGES |= {"U8": "ByteStorage", "C128": "ComplexDoubleStorage"}
TYPES = {"F32": "float32", "BF16": "bfloat16", "I64": "int64", "U8": "uint8"}
WIDTHS = {"F32": 4, "BF16": 2, "I64": 8, "U8": 1, "F8_E4M3": 1, "C128": 16}


@dataclass
class Global:
    path: str


@dataclass
class Call:
    path: str
    arguments: tuple = ()
    state: object = None
    __hash__ = object.__hash__


@dataclass(eq=False)
class Storage:
    dtype: str
    data: bytes


@dataclass
class Saving:
    storages: list = field(default_factory=list)
    is_older: bool = False


class Pickler(pickle._Pickler):
    def __init__(self, file, protocol, saving):
        super().__init__(file, protocol)
        self.saving = saving

    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        storages = self.saving.storages
        storages += [value] * (value not in storages)
        kind = Global(f"torch.{STORAGES.get(value.dtype, 'storage.UntypedStorage')}")
        count = len(value.data) // WIDTHS[value.dtype]
        return ("storage", kind, str(storages.index(value)), "cpu", count) + (
            None,
        ) * self.saving.is_older

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, (Global, Call)):
            return super().save(value, save_persistent_id)
        module, _, name = value.path.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        if isinstance(value, Call):
            self.save(value.arguments)
            self.write(pickle.REDUCE)
        if isinstance(value, Call) and value.state is not None:
            self.save(value.state)
            self.write(pickle.BUILD)
        return None


def pickled(value, protocol=2, saving=None):
    file = io.BytesIO()
    Pickler(file, protocol, saving or Saving()).dump(value)
    return file.getvalue()


def zipped(entries, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def entries_of(value, protocol=2):
    saving = Saving()
    entries = {"data.pkl": pickled(value, protocol, saving), "byteorder": "little"}
    return entries | {f"data/{key}": each.data for key, each in enumerate(saving.storages)}


def saved(value, protocol=2):
    return zipped(entries_of(value, protocol))


def saved_in_older_form(value, protocol=2):
    saving = Saving(is_older=True)
    start = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    data = b"".join(pickled(each, protocol) for each in start) + pickled(value, protocol, saving)
    storages = list(enumerate(saving.storages))[::-1]
    data += pickled([str(key) for key, _ in storages], protocol)
    for _, storage in storages:
        data += struct.pack("<Q", len(storage.data) // WIDTHS[storage.dtype]) + storage.data
    return data


def row_major(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def view(storage, offset, shape, strides):
    arguments = (storage, offset, tuple(shape), tuple(strides), False, OrderedDict())
    if storage.dtype == "F8_E4M3":
        return Call("torch._utils._rebuild_tensor_v3", (*arguments, Global("torch.float8_e4m3fn")))
    return Call("torch._utils._rebuild_tensor_v2", arguments)


def whole(values):
    return view(Storage(values.dtype, values.data), 0, values.shape, row_major(values.shape))


def state_dict(tensors):
    return OrderedDict((name, whole(values)) for name, values in tensors.items())


def gathered(values, offset, shape, strides):
    """The elements of a view, by the definition of strides."""
    width = WIDTHS[values.dtype]
    places = (
        offset + sum(i * stride for i, stride in zip(index, strides, strict=True))
        for index in itertools.product(*map(range, shape))
    )
    data = b"".join(values.data[place * width : (place + 1) * width] for place in places)
    return Tensor(values.dtype, list(shape), data)


def box(values, origin, shape):
    strides = row_major(values.shape)
    offset = sum(i * stride for i, stride in zip(origin, strides, strict=True))
    return gathered(values, offset, shape, strides)


def in_column_order(values):
    """A tensor whose storage has its axes in reverse."""
    stored = gathered(values, 0, values.shape[::-1], row_major(values.shape)[::-1])
    return view(Storage(values.dtype, stored.data), 0, values.shape, row_major(stored.shape)[::-1])


def counting(*shape, start=0, dtype="F32"):
    return tensor(dtype, shape, range(start, start + math.prod(shape)))


def size(numbers):
    return Call("torch.Size", (tuple(numbers),))


def distributed(chunks_by_keys, ranks=2, store=whole, edit=lambda metadata: None):
    """The files of a DCP. Each key path has a tensor, and the origin and shape of each chunk."""
    prefix = "torch.distributed.checkpoint.metadata."
    files = {f"__{rank}_0.distcp": b"" for rank in range(ranks)}
    metadata = {"state_dict_metadata": {}, "planner_data": {}, "storage_data": {}}
    for keys, (values, chunks) in chunks_by_keys.items():
        name = ".".join(keys)
        metadata["planner_data"][name] = keys
        properties = Call(
            prefix + "TensorProperties", (), (Global(f"torch.{TYPES[values.dtype]}"),)
        )
        boxes = [{"offsets": size(origin), "sizes": size(shape)} for origin, shape in chunks]
        described = {"properties": properties, "size": size(values.shape)}
        described["chunks"] = [Call(prefix + "ChunkStorageMetadata", (), each) for each in boxes]
        metadata["state_dict_metadata"][name] = Call(
            prefix + "TensorStorageMetadata", (), described
        )
        for (origin, shape), file in zip(chunks, itertools.cycle(list(files))):
            data = saved(store(box(values, origin, shape)))
            index = Call(prefix + "MetadataIndex", (), {"fqn": name, "offset": size(origin)})
            place = {"relative_path": file, "offset": len(files[file]), "length": len(data)}
            metadata["storage_data"][index] = Call(prefix + "_StorageInfo", (), place)
            files[file] += data
    edit(metadata)
    return files | {".metadata": pickled(Call(prefix + "Metadata", (), metadata), 4)}


def placement(name, **state):
    return Call(f"torch.distributed.tensor.placement_types.{name}", (), state)


def dtensor(shape, part, coordinate, placements):
    kind = Global("torch.distributed.tensor.DTensor")
    mesh = Call("torch.distributed.DeviceMesh", (), {"_coordinate_on_dim": coordinate})
    spec = Call("torch.distributed.DTensorSpec", (), {"mesh": mesh, "placements": placements})
    rebuild = Global("torch._utils._rebuild_wrapper_subclass")
    arguments = (kind, Global("torch.float32"), tuple(shape))
    state = (None, {"_local_tensor": whole(part), "_spec": spec})
    return Call("torch._tensor._rebuild_from_type_v2", (rebuild, kind, arguments, state))


def zero(parameters, ranks, stage, buffers=None, **settings):
    """The files of a DeepSpeed step with one group of parameters."""
    flats = [each.values() for each in parameters.values()]
    runs = flats if stage == 3 else [list(itertools.chain(*flats))]
    model = {"dp_world_size": ranks, "mp_world_size": 1, "shared_params": {}}
    model["param_shapes"] = [OrderedDict((name, size(t.shape)) for name, t in parameters.items())]
    model["module"] = state_dict(dict.fromkeys(parameters, counting(0)) | (buffers or {}))
    files = {}
    for rank in range(ranks):
        values = []
        for run in runs:
            each = math.ceil(len(run) / ranks)
            values += (run + [-1] * ranks)[rank * each : (rank + 1) * each]
        # Stage 3 cuts a rank's values into arrays wherever a limit on their size falls.
        arrays = [values[:3], values[3:]] if stage == 3 else [values]
        key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        state = {key: [whole(tensor("F32", [len(each)], each)) for each in arrays]}
        start = f"zero_pp_rank_{rank}_mp_rank_00"
        files[f"{start}_optim_states.pt"] = saved({"optimizer_state_dict": state})
        files[f"{start if stage == 3 else 'mp_rank_00'}_model_states.pt"] = saved(model | settings)
    return files
