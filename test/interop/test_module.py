"""The Python module, against the program's own output and against safetensors."""

import copy
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import unquant
from checks import bits_of, read_tensors
from program import ROOT, convert
from safetensors import safe_open
from safetensors.torch import save_file
from support.hub import Hub

SAMPLES = sorted(path.parent for path in ROOT.glob("data/tiny-*/config.json"))
TINY = ROOT / "data/tiny-fp8"
NAME = "model.layers.0.mlp.down_proj.weight"


def assert_same(ours, expected):
    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bits_of(ours.contiguous()), bits_of(expected.contiguous()))


def random_index(chance, shape):
    def item(size):
        start, stop = sorted(chance.randrange(-size - 2, size + 2) for _ in range(2))
        return chance.choice(
            [
                slice(None),
                slice(start, stop),
                slice(start, None, chance.randint(1, 5)),
                chance.randrange(-size, size),
            ]
        )

    items = [item(size) for size in shape]
    begin = chance.randint(0, len(items))
    return (*items[:begin], ..., *items[chance.randint(begin, len(items)) :])


def assert_reads_as(model, expected, tries=6):
    assert model.keys() == sorted(expected)
    chance = random.Random(0)
    for name, whole in expected.items():
        assert_same(model.get_tensor(name), whole)
        for _ in range(tries):
            index = random_index(chance, whole.shape)
            assert_same(model.get_slice(name)[index], whole[index])
        if whole.ndim > 0:
            assert_same(
                torch.cat(list(model.iter_rows(name, chunk_rows=len(whole) // 3 + 1))), whole
            )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        for name, value in server.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Tensors that several threads share: a dense one, block FP8, and transposed MXFP4."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("large")
    tensors = {
        "dense": torch.randn(3000, 2048).bfloat16(),
        "fp8.weight": torch.randn(2560, 2048).to(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": torch.rand(20, 16) + 0.5,
        "experts_blocks": torch.randint(256, (3, 1440, 45, 16), dtype=torch.uint8),
        "experts_scales": torch.randint(120, 130, (3, 1440, 45), dtype=torch.uint8),
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_every_sample_reads_as_it_converts(tmp_path, sample):
    with unquant.open(sample) as model:
        assert_reads_as(model, read_tensors(convert(sample, tmp_path / "out")))
        for name, wide in read_tensors(convert(sample, tmp_path / "wide", "--dtype=fp32")).items():
            assert_same(model.get_tensor(name, dtype=torch.float32), wide)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_tensors(tmp_path, large, threads):
    expected = read_tensors(convert(large, tmp_path / "out"))
    assert_reads_as(unquant.open(large, threads=threads), expected, tries=25)


def test_a_dense_file_reads_as_in_safetensors(tmp_path):
    kinds = (torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64, torch.complex64)
    tensors = {str(kind): (torch.rand(3, 4) * 9).to(kind) for kind in kinds}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 4)}
    save_file(tensors, tmp_path / "m.safetensors", {"format": "pt", "note": "é"})
    for framework in ("pt", "np"):
        theirs = safe_open(tmp_path / "m.safetensors", framework)
        ours = unquant.open(tmp_path / "m.safetensors", framework)
        assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
        for name in tensors:
            a, b = ours.get_tensor(name), theirs.get_tensor(name)
            assert (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist())
            a, b = ours.get_slice(name), theirs.get_slice(name)
            assert (a.get_dtype(), a.get_shape()) == (b.get_dtype(), b.get_shape())


def test_numpy_gets_bf16_widened():
    expected = unquant.open(TINY).get_tensor("model.norm.weight").float().numpy()
    array = unquant.open(TINY, "np").get_tensor("model.norm.weight")
    assert (array.dtype, array.tolist(), array.flags.owndata) == (
        numpy.float32,
        expected.tolist(),
        True,
    )


def test_the_options_are_the_flags(tmp_path):
    rows, columns = unquant.open(TINY).get_slice(NAME).get_shape()
    module = "base_model.model." + NAME.removesuffix(".weight")
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text(
        '{"peft_type": "LORA", "r": 2, "lora_alpha": 2}'
    )
    factors = {
        f"{module}.lora_A.weight": torch.randn(2, columns),
        f"{module}.lora_B.weight": torch.randn(rows, 2),
    }
    save_file(factors, tmp_path / "lora/adapter_model.safetensors")
    flags = (
        "--adapter",
        tmp_path / "lora",
        "--strength=-0.5",
        "--dtype=fp16",
        "--cast-all",
        "--include=*mlp*",
        "--include=*norm*",
    )
    model = unquant.open(
        TINY,
        adapter=(tmp_path / "lora", -0.5),
        dtype="float16",
        cast_all=True,
        include=["*mlp*", "*norm*"],
    )
    assert_reads_as(model, read_tensors(convert(TINY, tmp_path / "out", *flags)))


def test_every_failure_is_one_type_with_findings(tmp_path):
    save_file({"big": torch.full((4,), 1e9)}, tmp_path / "m.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "m.safetensors").read_bytes()[:-1])
    model, closed = (unquant.open(tmp_path / "m.safetensors") for _ in range(2))
    closed.close()
    for code, action in (
        ("not-found", lambda: unquant.open(tmp_path / "absent")),
        ("truncated", lambda: unquant.open(tmp_path / "cut.safetensors")),
        ("usage", lambda: unquant.open(TINY, "tf")),
        ("usage", lambda: unquant.open(TINY, adaptor="x")),
        ("usage", lambda: unquant.open(TINY, overwrite=True)),
        ("usage", lambda: unquant.open(TINY, threads="many")),
        ("usage", lambda: unquant.open("a\0b")),
        ("no-match", lambda: model.get_tensor("absent")),
        ("overflow", lambda: model.get_tensor("big", dtype="float16")),
        ("usage", lambda: model.get_tensor("big", dtype="int8")),
        ("usage", lambda: model.get_slice("big")[4]),
        ("usage", lambda: model.get_slice("big")[::-1]),
        ("usage", lambda: model.get_slice("big")[0, 0]),
        ("usage", lambda: model.iter_rows("big", chunk_rows=0)),
        ("usage", lambda: closed.get_tensor("big")),
        (
            "source-changed",
            lambda: (os.utime(tmp_path / "m.safetensors", (1, 1)), model.get_tensor("big")),
        ),
    ):
        with pytest.raises(unquant.Error, match=code) as caught:
            action()
        assert [each.code for each in copy.copy(caught.value).findings] == [code]


def test_only_what_is_asked_for_is_downloaded(hub, large):
    hub.publish("owner/large", large)
    local, remote = unquant.open(large), unquant.open("hf://owner/large")
    for name, index, needed in (
        ("dense", slice(1000, 1100), 409_600),
        ("fp8.weight", slice(0, 1024), 1 << 21),
        ("experts", 1, 1440 * 45 * 17),
    ):
        hub.requests.clear()
        assert_same(remote.get_slice(name)[index], local.get_slice(name)[index])
        assert sum(request.sent for request in hub.requests) < needed + 50_000


def test_iterating_holds_one_chunk(large):
    model = unquant.open(large, "np")
    tracemalloc.start()
    for rows in model.iter_rows("fp8.weight", chunk_rows=64):
        assert rows.shape == (64, 2048)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * rows.nbytes


class Rows(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 12

    def __getitem__(self, number):
        return self.model.get_slice("fp8.weight")[200 * number : 200 * number + 300]


@pytest.mark.parametrize("is_remote", [False, True])
def test_threads_and_forked_workers_at_once(hub, large, is_remote):
    hub.publish("owner/large", large)
    expected = unquant.open(large).get_tensor("fp8.weight")
    model, stop = unquant.open("hf://owner/large" if is_remote else large), threading.Event()

    def keep_reading():
        while not stop.is_set():
            assert_same(model.get_tensor("fp8.weight"), expected)

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for _ in range(3):
                loader = torch.utils.data.DataLoader(
                    Rows(model), None, num_workers=2, multiprocessing_context="fork", timeout=120
                )
                for number, rows in enumerate(loader):
                    assert_same(rows, expected[200 * number : 200 * number + 300])
        finally:
            stop.set()
    for reader in readers:
        reader.result()
    assert_same(pickle.loads(pickle.dumps(model)).get_tensor("fp8.weight"), expected)


def run_python(script, **options):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tools/module")}
    return subprocess.Popen([sys.executable, "-B", "-c", script], env=env, text=True, **options)


def test_it_imports_no_framework_and_installs_no_handler():
    script = f"""
import sys, threading, unquant
caught = lambda: [line for line in open("/proc/self/status") if line[:6] in ("SigCgt", "SigIgn")]
threading.Thread().start()  # The C library catches a signal of its own from here on.
before = caught()
model = unquant.open({str(TINY)!r}, "np")
assert not {{"numpy", "torch"}} & set(sys.modules)
model.get_tensor({NAME!r})
assert "torch" not in sys.modules and caught() == before
"""
    assert run_python(script).wait(120) == 0


def test_ctrl_c_ends_a_wait_for_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/m.safetensors"
        # A shell ignores Ctrl-C for what it runs in the background, and children inherit that.
        heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        script = f"{heeding}; import unquant; unquant.open({url!r})"
        process = run_python(script, stderr=subprocess.PIPE)
        with server.accept()[0]:
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=15)[1]
