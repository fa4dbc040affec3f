"""Labelled 32 px pictures for the guided models, and a linear autoencoder that gives them a latent."""

from pathlib import Path

import emoji_font
import fashion
import numpy as np
import torch
from diffusers import AutoencoderKL
from photographs import NAMES as PHOTOGRAPHS
from PIL import Image, ImageDraw, ImageFont, ImageOps
from skimage import data
from torch import nn
from torch.nn import functional

SIDE, CLASSES, FIGURES = 32, 10, 100
EMOJI_CLASSES = {
    "moons": (0x1F311, 0x1F31E),
    "plants": (0x1F337, 0x1F344),
    "fruit": (0x1F345, 0x1F353),
    "dishes": (0x1F354, 0x1F372),
    "animals": (0x1F42D, 0x1F43C),
    "hands": (0x1F446, 0x1F450),
    "people": (0x1F466, 0x1F478),
    "hearts": (0x1F493, 0x1F49F),
    "faces": (0x1F600, 0x1F637),
    "vehicles": (0x1F68C, 0x1F69C),
}
# From Debian's tuxpaint-stamps-default.
STAMPS = Path("/usr/share/tuxpaint/stamps")
STAMP_CLASSES = (
    *("animals/birds", "animals/insects", "animals/mammals", "food/fruit", "food/vegetables"),
    *("household", "plants", "seasonal", "town", "vehicles"),
)


def clothes():
    """Fashion-MNIST's training set as uint8 RGB, and its labels."""
    images, labels = fashion.load("train")
    return functional.pad(torch.tensor(images), [2] * 4)[:, None].expand(-1, 3, -1, -1), torch.tensor(labels).long()


def emoji(each_its_own=False):
    font = ImageFont.truetype(emoji_font.FONT, 109)

    def glyph(code):
        canvas = Image.new("RGBA", (136, 136))
        ImageDraw.Draw(canvas).text((0, 4), chr(code), font=font, embedded_color=True)
        return canvas.reduce(2)

    return _scattered([[*map(glyph, range(first, last + 1))] for first, last in EMOJI_CLASSES.values()], each_its_own)


def stamps(each_its_own=False):
    files = [sorted((STAMPS / name).rglob("*.png"))[:20] for name in STAMP_CLASSES]
    figures = [[ImageOps.pad(Image.open(file).convert("RGBA"), (68, 68)) for file in alike] for alike in files]
    return _scattered(figures, each_its_own)


def _scattered(glyphs, each_its_own, count=20_000):
    """Each class's figures, turned, moved and scaled at random on coloured gradients, and their classes.

    With `each_its_own`, `FIGURES` of them in a random order are a class apiece.
    """
    random = np.random.default_rng(0)
    if each_its_own:
        figures = [figure for alike in glyphs for figure in alike]
        glyphs = [[figures[index]] for index in random.permutation(len(figures))[:FIGURES]]
    images, labels = [], random.integers(len(glyphs), size=count)
    for label in labels:
        ends, side = random.integers(256, size=(2, 1, 3), dtype=np.uint8), int(random.integers(23, SIDE + 1))
        image = Image.fromarray(ends).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        figure = glyphs[label][random.integers(len(glyphs[label]))]
        figure = figure.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR).resize((side, side))
        image.paste(figure, tuple(random.integers(SIDE - side + 1, size=2).tolist()), figure)
        images.append(np.asarray(image))
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


def photos(count=20_000):
    """Crops of five photographs. A class is the left or right half of one of them."""
    random, pictures = np.random.default_rng(0), [Image.fromarray(getattr(data, name)()) for name in PHOTOGRAPHS]
    images, labels = [], random.integers(CLASSES, size=count)
    for label in labels:
        picture, side = pictures[label // 2], random.integers(64, 193)
        left = label % 2 * picture.width // 2 + random.integers(picture.width // 2 - side)
        top = random.integers(picture.height - side)
        images.append(np.asarray(picture.resize((SIDE, SIDE), box=(left, top, left + side, top + side))))
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


class PatchAutoencoder(AutoencoderKL):
    """The principal components of 2×2 patches. Four of them lose nothing of a grey picture."""

    def __init__(self, latent_channels):
        super().__init__(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            block_out_channels=(1, 1),
            norm_num_groups=1,
            latent_channels=latent_channels,
            sample_size=SIDE,
            scaling_factor=1.0,
            shift_factor=0.0,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
        self.encoder = nn.Conv2d(3, 2 * latent_channels, 2, 2)
        self.decoder = nn.ConvTranspose2d(latent_channels, 3, 2, 2)

    @torch.no_grad()
    def fit(self, images):
        """Like a trained VAE's, the channels have unit variance, and each mixes tone with boosted detail."""
        channels = self.config.latent_channels
        patches = functional.pixel_unshuffle(images, 2).movedim(1, 0).flatten(1).double()
        variances, directions = (part[..., -channels:] for part in torch.linalg.eigh(patches.cov()))
        mixing = torch.linalg.qr(torch.randn(channels, channels, dtype=torch.float64)).Q
        forward = mixing @ (directions * variances**-0.25).T
        forward /= (forward @ patches).std(1, keepdim=True)
        backward, mean = torch.linalg.pinv(forward), patches.mean(1).view(3, 4).mean(1)
        self.encoder.weight.zero_()[:channels] = forward.view(channels, 3, 2, 2)
        self.encoder.bias.fill_(-30)[:channels] = -forward @ mean.repeat_interleave(4)
        self.decoder.weight.copy_(backward.T.reshape(channels, 3, 2, 2))
        self.decoder.bias.copy_(mean)
