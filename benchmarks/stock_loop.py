"""The recipe and the per-step work of diffusers' train_unconditional.py, without its need for torchvision."""

import numpy as np
import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel

import diffusers_schedules as ds


def stock_loader(dataset, batch_size, channels, workers=0):
    def transform(examples):
        arrays = (np.array(image.convert("RGB" if channels == 3 else "L"), ndmin=3) for image in examples["image"])
        tensors = (torch.from_numpy(array).movedim(2 if channels == 3 else 0, 0) for array in arrays)
        return {"input": [(tensor.float().div(255) - 0.5) / 0.5 for tensor in tensors]}

    return torch.utils.data.DataLoader(dataset.with_transform(transform), batch_size, True, num_workers=workers)


class StockRun:
    """Linear betas, epsilon, AdamW and a linear decay. The EMA is our trainer's."""

    def __init__(self, unet_config, dataset, batch_size, steps, learning_rate, precision, workers=0):
        self.accelerator, ours = Accelerator(mixed_precision=precision), ds.TrainingSettings()
        self.unet, self.scheduler = UNet2DModel.from_config(unet_config), DDPMScheduler()
        self.ema = EMAModel(
            self.unet.parameters(),
            ours.ema_max_decay,
            use_ema_warmup=True,
            inv_gamma=ours.ema_inv_gamma,
            power=ours.ema_power,
        )
        optimizer = torch.optim.AdamW(self.unet.parameters(), learning_rate, (0.95, 0.999), weight_decay=1e-6)
        curve = get_scheduler("linear", optimizer, num_warmup_steps=steps // 20, num_training_steps=steps)
        loader = stock_loader(dataset, batch_size, unet_config["in_channels"], workers)
        self.unet, self.optimizer, loader, self.curve = self.accelerator.prepare(self.unet, optimizer, loader, curve)
        self.ema.to(self.accelerator.device)
        self.batches = (batch["input"] for _ in range(steps) for batch in loader)

    def step(self):
        images = next(self.batches)
        noise = torch.randn_like(images)
        timesteps = torch.randint(1000, (len(images),), device=images.device)
        output = self.unet(self.scheduler.add_noise(images, noise, timesteps), timesteps).sample
        loss = torch.nn.functional.mse_loss(output.float(), noise)
        self.accelerator.backward(loss)
        self.accelerator.clip_grad_norm_(self.unet.parameters(), 1.0)
        self.optimizer.step()
        self.curve.step()
        self.optimizer.zero_grad()
        self.ema.step(self.unet.parameters())
        return loss.item()
