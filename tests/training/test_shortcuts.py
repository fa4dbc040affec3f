import copy
from functools import partial

import pytest
import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from runs import assert_same_run
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from diffusers_schedules.training import shortcuts
from diffusers_schedules.training.shortcuts import Shortcuts
from diffusers_schedules.training.unets import unet_config


@pytest.mark.parametrize("checkpointing", [False, True])
def test_shortcuts_keep_values_gradients_and_dropout(monkeypatch, checkpointing):
    model = UNet2DModel.from_config(unet_config("small", (14, 18), 3), dropout=0.3).double()
    if checkpointing:
        model.enable_gradient_checkpointing()
    images, folded = torch.randn(3, 3, 14, 18).double(), []
    monkeypatch.setattr(
        shortcuts,
        "conv_transpose2d",
        lambda *args, **kwargs: folded.append(1) or torch.conv_transpose2d(*args, **kwargs),
    )

    def results():
        torch.manual_seed(0)
        output = model(images, 500).sample
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

    def layers():
        return [(type(layer), layer.training) for layer in model.modules()]

    expected, before = results(), layers()
    with pytest.raises(SystemError), Shortcuts(model).taken():
        assert_close(results(), expected, atol=1e-5, rtol=1e-5)
        raise SystemError
    assert folded and layers() == before


@pytest.mark.parametrize(
    ("options", "change", "size"),
    [
        ({"kernel_size": 5, "padding": 2}, None, None),
        ({"interpolate": False}, None, None),
        ({"norm_type": "ln_norm", "eps": 1e-5}, None, None),
        ({}, None, (15, 15)),
        ({}, lambda conv: setattr(conv, "padding_mode", "circular"), None),
        ({}, lambda conv: conv.register_forward_hook(lambda _, __, output: -output), None),
    ],
)
def test_an_unusual_upsampler_is_left_alone(options, change, size):
    layer, images = Upsample2D(4, use_conv=True, **options), torch.randn(2, 4, 8, 8)
    if change:
        change(layer.conv)
    expected = copy.deepcopy(layer)(images, size)
    with Shortcuts(layer).taken():
        assert torch.equal(layer(images, size), expected)


def test_a_compiled_run_is_one_graph_and_trains_the_same_weights(train, monkeypatch, tmp_path):
    torch._dynamo.reset()
    small = {"sample_size": 8, "block_out_channels": (8, 8), "norm_num_groups": 4, "add_attention": False}
    UNet2DModel.from_config(unet_config("small", 14, 3) | small).save_config(tmp_path / "unet")
    settings = {"model_config_name_or_path": str(tmp_path / "unet"), "checkpointing_steps": 2, "eval_batch_size": 1}
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=(graphs := CompileCounterWithBackend("eager")))
    )
    compiled = train("compiled", compile=True, **settings)
    assert graphs.frame_count == 1
    assert_same_run(compiled, train("eager", **settings), 1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the run would take the GPU")
def test_compiling_in_half_precision_on_a_cpu_is_refused(train, monkeypatch):
    # A process can have only one real precision.
    monkeypatch.setattr("accelerate.Accelerator.mixed_precision", "bf16")
    with pytest.raises(ValueError, match="needs float32"):
        train(compile=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, None),
        ({"time_embedding_norm": "scale_shift"}, None),
        ({"non_linearity": "mish"}, None),
        ({"output_scale_factor": 2.0}, None),
        ({"skip_time_act": True}, None),
        ({"conv_shortcut_bias": False}, None),
        ({"down": True}, None),
        ({}, lambda block: setattr(block.conv2, "padding_mode", "circular")),
        ({}, lambda block: block.conv_shortcut.register_forward_hook(lambda _, __, output: -output)),
    ],
)
def test_any_residual_block_keeps_its_values(options, change, layout):
    block = ResnetBlock2D(in_channels=4, out_channels=8, temb_channels=6, groups=2, **options)
    inputs = torch.randn(2, 4, 8, 8).contiguous(memory_format=layout), torch.randn(2, 6)
    if change:
        change(block)
    expected = block(*inputs)
    with Shortcuts(block).taken():
        assert (type(block) is ResnetBlock2D) == bool(options or change)
        assert_close(block(*inputs), expected)
