"""Files whose numbers do not mean what they seem to."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from profiles import ADOBE_RGB, DISPLAY_P3, SRGB, grey_ink_profile, grey_profile, rgb_profile, srgb_encoded
from test_data import GREY, RGB, loaded, source

import diffusers_schedules as ds
from diffusers_schedules.training.images import cropped
from diffusers_schedules.training.trainer import Trainer


def levels(*arguments, **options):
    return (loaded(*arguments, **options) + 1) * 127.5


@pytest.mark.parametrize("primaries", [DISPLAY_P3, ADOBE_RGB])
@pytest.mark.parametrize(("mode", "form"), [("RGB", "PNG"), ("RGBA", "PNG"), ("RGB", "TIFF"), ("RGB", "WEBP")])
def test_wide_gamut_profiles_give_the_srgb_colour(primaries, mode, form):
    wanted = np.array([0.7, 0.1, 0.2])
    stored = np.round(255 * (wanted @ SRGB @ np.linalg.inv(primaries)) ** (1 / 2.2)).astype(int)
    image = Image.new("RGB", (8, 8), tuple(stored)).convert(mode)
    found = levels(image, form, icc_profile=rgb_profile(primaries), lossless=True)[:, 0, 0]
    assert found == pytest.approx(srgb_encoded(wanted), abs=2) and np.abs(found - stored).max() > 10


def test_cmyk_and_grey_profiles():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert levels(cyan, "TIFF", icc_profile=grey_ink_profile()) == pytest.approx(srgb_encoded((76 / 116) ** 3), abs=2)
    for image in (Image.new("L", (8, 8), 64), Image.new("I;16", (8, 8), 64 * 257)):
        assert levels(image, icc_profile=grey_profile(1.0)) == pytest.approx(srgb_encoded(64 / 255), abs=1)
    with pytest.raises(ValueError, match="colour profile is damaged"):
        loaded(Image.fromarray(RGB), icc_profile=b"nonsense")


def test_a_white_is_zero_tiff():
    inverted = Image.fromarray((255 - GREY).astype(np.uint16) * 257)
    assert loaded(inverted, "TIFF", tiffinfo={262: 0}) == pytest.approx(loaded(Image.fromarray(GREY)), abs=1e-6)


def first_pixels(folder, **settings):
    trainer = Trainer(ds.TrainingSettings(train_data_dir=folder, output_dir=folder / "run", **settings))
    return trainer.batches.image_format.centred(trainer.plan.data.training)[:, 0, 0, 0].tolist()


def test_twelve_bits_in_sixteen_are_told_from_the_whole_folder(tmp_path):
    for value in (273, 4095):
        Image.new("I;16", (8, 8), value).save(tmp_path / f"{value}.png")
    assert first_pixels(tmp_path) == pytest.approx([273 / 4095 * 2 - 1, 1])
    assert first_pixels(tmp_path, bit_depth=16) == pytest.approx([273 / 65535 * 2 - 1, 4095 / 65535 * 2 - 1])
    with pytest.raises(ValueError, match="use 12 bits"):
        first_pixels(tmp_path, bit_depth=8)


def test_twelve_bit_colour_is_refused(tmp_path):
    rows = zlib.compress((b"\0" + struct.pack(">H", 4000) * 12) * 4)
    parts = [b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"]
    body = b"".join(struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    (tmp_path / "scan.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    with pytest.raises(ValueError, match=r"scan\.png.*only 12 bits"):
        first_pixels(tmp_path)


def test_raw_files_are_named_unless_their_jpeg_is_there(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.JPG")
    (tmp_path / "a.CR2").write_bytes(b"raw")
    assert len(source(train_data_dir=tmp_path)) == 1
    for name in ("b.NEF", "c.exr"):
        (tmp_path / name).write_bytes(b"raw")
    with pytest.raises(ValueError, match=r"2 of the files.*b\.NEF.*raw"):
        source(train_data_dir=tmp_path)


def test_crops_that_are_not_square():
    assert np.array_equal(cropped(Image.fromarray(GREY), (4, 12), 1)[0], GREY[2:6] / np.float32(127.5) - 1)
    assert np.array_equal(cropped(Image.fromarray(GREY), (8, 2), 1, 1.0)[0], GREY[:, 10:] / np.float32(127.5) - 1)
