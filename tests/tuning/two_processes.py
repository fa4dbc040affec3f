"""Run by `accelerate launch`: tunes with the other process, then alone."""

import os

import diffusers
import torch

import diffusers_schedules as ds

torch.manual_seed(0)
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
pipe, calls = diffusers.DDPMPipeline(diffusers.UNet2DModel(sample_size=4, **blocks), diffusers.DDPMScheduler()), []
pipe.unet.register_forward_hook(lambda *_: calls.append(1))
options = {"budget": 340, "batch_size": 2, "progress": False}
together, share = ds.tune(pipe, 2, **options), len(calls)
os.environ["WORLD_SIZE"] = "1"
alone = ds.tune(pipe, 2, **options)
assert together.config.tuned["samplers"] and together.config == alone.config
assert share < 0.7 * (len(calls) - share)
print("shared and alike")
