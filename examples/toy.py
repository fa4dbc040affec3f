"""Learn a spiral of points with a network of your own, and plot it. It takes some seconds on a CPU."""

import matplotlib.pyplot as plt
import torch
from torch import nn

import diffusers_schedules as ds


class Net(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.register_buffer("frequencies", 2.0 ** torch.arange(4))
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.SiLU())]
        self.layers = nn.Sequential(nn.Linear(27, width), nn.SiLU(), *hidden, nn.Linear(width, 2))

    def forward(self, sample, timesteps):
        inputs = torch.cat([sample, timesteps[:, None] / 1000], 1)
        angles = (inputs[:, :, None] * self.frequencies).flatten(1)
        return self.layers(torch.cat([inputs, angles.sin(), angles.cos()], 1))


torch.manual_seed(0)
turns = 3 + 9 * torch.rand(10_000, 1)
points = 100 + turns * torch.cat([turns.cos(), turns.sin()], 1) + 0.2 * torch.randn(10_000, 2)

net = Net()
folder = ds.train(
    model=net, data=points, max_train_steps=800, train_batch_size=256, output_dir="runs/toy", overwrite_output_dir=True
)
scheduler = ds.LogSNRScheduler.from_pretrained(folder, subfolder="scheduler")
samples = ds.sample(net, scheduler, torch.randn(2000, 2), 20).value

figure, axes = plt.subplots(1, 2, figsize=(8, 4), sharex=True, sharey=True, layout="constrained")
for panel, title, shown in zip(axes, ("data", "samples"), (points[:2000], samples)):
    panel.scatter(*shown.T, s=2)
    panel.set(title=title, aspect="equal")
figure.savefig(folder / "toy.png")
