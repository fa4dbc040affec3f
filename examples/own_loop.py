"""Min-SNR in a plain diffusers training loop. The three lines to add are marked."""

import torch
from diffusers import DDPMScheduler, UNet2DModel

import diffusers_schedules as ds  # 1

torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(32, 32),
    layers_per_block=1,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
)
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
min_snr = ds.MinSNRCallback(gamma=5.0)  # 2

for step in range(41):
    images = (torch.rand(16, 3, 1, 1) * 2 - 1).expand(-1, -1, 8, 8)  # Plain colours stand in for your data.
    noise = torch.randn(images.shape)
    timesteps = torch.randint(scheduler.config.num_train_timesteps, (len(images),))
    prediction = unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample
    loss = min_snr(scheduler, prediction, noise, timesteps)  # 3, in place of F.mse_loss(prediction, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
