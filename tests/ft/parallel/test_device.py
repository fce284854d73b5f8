"""The choices made for a GPU, against a stand-in. No kernel runs here."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from ft import InputError, ParallelConfig
from ft.parallel import device, foreach

GPU = torch.device("cuda", 0)


@pytest.fixture
def eight_gpus(monkeypatch):
    for name, value in {
        "is_available": True,
        "device_count": 8,
        "is_bf16_supported": True,
        "get_device_name": "NVIDIA H100 80GB HBM3",
        "get_device_properties": SimpleNamespace(total_memory=80e9),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)


def test_defaults_with_gpus(eight_gpus):
    assert device.ranks("auto", None) == 8
    assert device.ranks("cpu", None) == 2
    assert device.compute_dtype(GPU, "auto") == torch.bfloat16
    assert device.peak_flops(device.processor("auto")) == 989e12
    assert device.activations_are_large(GPU, 30e9)
    assert not device.activations_are_large(GPU, 5e9)
    with pytest.raises(InputError, match="this node has 8"):
        device.ranks("auto", 9)


def test_defaults_without(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device.ranks("auto", None) == 2
    assert device.compute_dtype(torch.device("cpu"), "auto") == torch.float32
    assert device.peak_flops(device.processor("auto")) is None
    with pytest.raises(InputError, match="no GPU"):
        device.ranks("cuda", None)


def test_a_gpu_has_called_attention_before_anything_is_compiled(eight_gpus, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: device)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *heads: calls.append(heads))
    assert device.claim("cuda", 0) == GPU
    assert calls == [(GPU, GPU, GPU)]
    with pytest.raises(device.NoGpuError, match="no longer sees GPU 8"):
        device.claim("cuda", 8)


def test_compiled_kernels_are_launched_without_the_gil(monkeypatch):
    seen = []

    def compile_fx(graph, inputs, config_patches, **_):
        seen.append(config_patches["use_static_cuda_launcher"])
        return graph

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    device.compile_repeatably(lambda x: x + 1)(torch.ones(2))
    assert seen == [False]


def test_the_copier_which_stands_on_a_private_call_of_torch():
    sources = [torch.randn(3, 2), torch.tensor(7), torch.ones(5, dtype=torch.bfloat16)]
    targets = [torch.zeros_like(source) for source in sources]
    copier = device.Copier(torch.device("cpu"))
    copier.copy(targets, sources, copier.mark())
    assert all(map(torch.equal, targets, sources))


def test_nodes_on_one_machine_share_no_gpu(eight_gpus, monkeypatch):
    def visible(nproc):
        return [env["CUDA_VISIBLE_DEVICES"] for env in device.split_into_nodes("auto", nproc, 3)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2,1,0")
    assert visible(1) == ["7", "6", "5"]
    assert visible(3) == ["7,6,5", "4,3,2"]
    with pytest.raises(InputError, match="this node has 8"):
        visible(9)


def test_the_list_operations_which_are_private_in_torch():
    tensors = [torch.tensor([1.0, -3.0]), torch.tensor([[2.0]]), torch.tensor([5.0, math.nan, 7.0])]
    clones = foreach.clone(tensors)
    foreach.multiply_(clones, 2)
    assert tensors[0].tolist() == [1, -3]
    assert foreach.largest_magnitudes(clones).nan_to_num(-1).tolist() == [6, 4, -1]
    # The meta device takes the GPU's branch.
    assert foreach.largest_magnitudes([tensor.to("meta") for tensor in tensors]).shape == (3,)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_card_is_not_taken_for_one_with_a_similar_name(name, teraflops):
    assert device.peak_flops(name) == (teraflops and teraflops * 1e12)


def test_the_loss_is_fused_by_default_only_on_a_gpu():
    assert ParallelConfig().fuses_loss(GPU)
    assert not ParallelConfig().fuses_loss(torch.device("cpu"))
    assert not ParallelConfig(loss="plain").fuses_loss(GPU)


@pytest.mark.job
def test_a_run_on_the_cpu_of_a_machine_with_gpus_warns(run, tmp_path, monkeypatch):
    """The device files and the driver's complaint are stand-ins."""

    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    for name in "nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm":
        (tmp_path / name).touch()
    monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the workers, which have no stand-ins
    short = ["train.steps=1", "launch.nproc=1"]
    output = run(*short, "train.device=auto").output
    assert "TRAINING ON THE CPU, although this machine has 2 GPUs: The NVIDIA driver" in output
    assert "is too old" in run(*short, "train.device=cuda", status=2).output
    assert "GPU" not in run(*short, "train.device=cpu").output
