import io
import json
import tracemalloc
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from runs import colour_folder

import diffusers_schedules as ds
from diffusers_schedules.training.batches import Batches, noise_like
from diffusers_schedules.training.images import ImageFormat, Record, decode
from diffusers_schedules.training.processes import Team
from diffusers_schedules.training.scales import data_scales
from diffusers_schedules.training.sources import chunks
from diffusers_schedules.training.splits import find_splits
from diffusers_schedules.training.survey import survey

RGB = np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def loaded(image, form="PNG", side=8, channels=3, **options):
    image.save(file := io.BytesIO(), form, **options)
    return ImageFormat((side, side), channels).example(Record("image", file.getvalue()))[0]


def source(**settings):
    return find_splits(ds.TrainingSettings(**settings)).open(settings.get("split", "train"))


def described(folder):
    return [(record.name.rsplit("/", 1)[1], record.label, record.caption) for record in source(train_data_dir=folder)]


@pytest.mark.parametrize(
    ("mode", "form"),
    [("RGB", "BMP"), ("RGB", "TIFF"), ("RGB", "PPM"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("P", "GIF"), ("P", "PNG")],
)
def test_colour_forms_equal_the_clean_form(mode, form):
    clean = Image.fromarray(RGB)
    other = Image.fromarray(np.arange(96, dtype=np.uint8).reshape(8, 12)) if mode == "P" else clean.convert(mode)
    if mode == "P":
        other.putpalette(RGB.tobytes())
    assert np.array_equal(loaded(other, form), RGB[:, 2:10].transpose(2, 0, 1).astype(np.float32) / 127.5 - 1)


@pytest.mark.parametrize("side", [8, 4])
def test_grey_forms_equal_the_clean_form(side):
    clean = Image.fromarray(GREY)
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    forms = [(clean.convert("LA"), "PNG"), (clean.convert("P"), "PNG"), (deep, "PNG"), (deep, "TIFF")]
    for image, form in [*forms, (Image.fromarray(GREY / np.float32(255)), "TIFF")]:
        assert loaded(image, form, side) == pytest.approx(loaded(clean, side=side), abs=1e-6 if side == 8 else 1 / 127)


def test_sixteen_bits_are_not_white():
    image = Image.fromarray(np.array([[0, 32768, 65535]] * 3, dtype=np.uint16))
    assert loaded(image, side=3, channels=1)[0, 0] == pytest.approx([-1, 0, 1], abs=1e-4)


def test_transparent_pixels_are_background():
    assert (loaded(Image.new("RGBA", (8, 8), (255, 0, 0, 0))) == 1).all()
    assert (loaded(Image.new("P", (8, 8), 0), transparency=0) == 1).all()


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation(form):
    clean, exif = Image.fromarray(RGB), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        loaded(clean.transpose(Image.Transpose.ROTATE_90), form, exif=exif, lossless=True), loaded(clean)
    )


def test_a_folder_as_desktops_leave_it(tmp_path):
    for name in ("a.png", "b.JPG", "train.png"):
        Image.new("RGB", (9, 9 + len(name))).save(tmp_path / name)
    for litter in (".DS_Store", "._a.png", "Thumbs.db", "desktop.ini", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("not an image")
    for data in (source(train_data_dir=tmp_path), source(dataset_name=tmp_path)):
        assert str(survey(data)) == "Data: 3 images, 9×14 to 9×18, 3 channels, no classes"


def test_split_folders_are_not_classes(tmp_path):
    colour_folder(tmp_path / "train", 3), colour_folder(tmp_path / "test", 1)
    (tmp_path / ".cache").mkdir()
    found = survey(source(train_data_dir=tmp_path))
    assert (found.count, found.classes) == (6, ["blue", "red"])
    assert survey(source(train_data_dir=tmp_path, split="test")).count == 2


def test_bad_files_are_named_before_anything_is_written(tmp_path, monkeypatch):
    folder = colour_folder(tmp_path / "data")
    (folder / "red/cut.png").write_bytes((folder / "red/0.png").read_bytes()[:90])
    with pytest.raises(ValueError, match=r"cut\.png"):
        ds.train(train_data_dir=str(folder), output_dir=str(tmp_path / "run"))
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr("diffusers_schedules.training.images.MAX_PIXELS", 50)
    with pytest.raises(ValueError, match=r"0\.png.*limit"):
        survey(source(train_data_dir=folder))
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="empty holds no images"):
        source(train_data_dir=tmp_path / "empty")


CLEAN = 'file_name,text,label\na.png,"é, red",007\nb.png,NA,x\n'
EXPECTED = [("a.png", "007", "é, red"), ("b.png", "x", "NA")]


@pytest.fixture
def two_images(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("L", (8, 8)).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", CLEAN),
        ("metadata.csv", "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,\r\n"),
        ("metadata.csv", "sep=;\nFile_Name;Text;Label;\n.\\a.png;é, red;007;\nb.png ;NA;x;\n"),
        ("metadata.csv", "My images\n\nfile_name\ttext\tlabel\nb.png\tNA\tx\na.png\té, red\t007"),
        ("metadata.jsonl", "\n\n".join(json.dumps({"file_name": f, "label": c, "text": t}) for f, c, t in EXPECTED)),
    ],
)
def test_metadata_as_spreadsheets_save_it(two_images, name, text):
    (two_images / name).write_bytes(text.encode())
    assert described(two_images) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.replace("b.png", "c.png").encode(), r"c\.png"),
        (CLEAN.replace('"', "").encode(), "line 2 has more cells"),
        (CLEAN.replace("b.png,NA,x\n", "").encode(), r"b\.png has no row"),
        ((CLEAN + "a.png,other,1").encode(), "twice"),
        (b"", r"a\.png has no row"),
    ],
)
def test_unclear_metadata_is_refused(two_images, content, message):
    (two_images / "metadata.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        described(two_images)


def test_class_names_as_pandas_and_macos_write_them(two_images):
    (two_images / "metadata.csv").write_text("file_name,label\na.png,7.0\nb.png,cafe\u0301", encoding="utf-8")
    assert [label for _, label, _ in described(two_images)] == ["7", "caf\xe9"]


def test_a_bad_jsonl_line_and_near_duplicate_classes_are_named(two_images):
    rows = '{"file_name": "a.png", "label": "cat "}\n{"file_name": "b.png", "label": "Cat"}\n'
    (two_images / "metadata.jsonl").write_text(rows + "[]")
    with pytest.raises(ValueError, match="line 3"):
        described(two_images)
    (two_images / "metadata.jsonl").write_text(rows)
    with pytest.raises(ValueError, match="only in case"):
        ds.train(train_data_dir=str(two_images), class_conditional=True, output_dir=str(two_images / "run"))


def table(count=10, step=20, **extra):
    images = [Image.new("L", (8, 8), step * index) for index in range(count)]
    dataset = datasets.Dataset.from_dict({"img": images, "kind": [index % 2 for index in range(count)], **extra})
    return dataset.cast_column("kind", datasets.ClassLabel(names=["even", "odd"]))


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet_saved_and_configured_data_sets(tmp_path, streaming):
    (tmp_path / "repo").mkdir()
    table().to_parquet(tmp_path / "repo/big.parquet")
    table(3).to_parquet(tmp_path / "repo/little.parquet")
    configs = "".join(
        f"- config_name: {n}\n  data_files:\n  - split: test\n    path: {n}.parquet\n" for n in ("little", "big")
    )
    (tmp_path / "repo/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    datasets.DatasetDict(train=table()).save_to_disk(tmp_path / "saved")
    for settings in (
        {"dataset_name": tmp_path / "repo/big.parquet"},
        {"dataset_name": tmp_path / "saved"},
        {"dataset_name": tmp_path / "repo", "dataset_config_name": "big", "split": "test"},
    ):
        data = source(**settings, streaming=streaming, max_train_steps=1, cache_dir=tmp_path / "cache")
        seen = [(decode(record).getpixel((0, 0)), record.label) for chunk in chunks(data) for record in chunk]
        assert seen == [(20 * index, ["even", "odd"][index % 2]) for index in range(10)]


def test_an_ambiguous_column_is_named(tmp_path):
    table(2, mask=[Image.new("L", (4, 4))] * 2).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match=r"image_column.*img, mask"):
        source(dataset_name=tmp_path)
    assert survey(source(dataset_name=tmp_path, image_column="mask")).sizes == {(4, 4): 2}


class Alone(Team):
    """One of several processes, without the others."""

    def from_main(self, work):
        return work()

    def wait(self):
        pass


@pytest.mark.parametrize("streaming", [False, True])
def test_every_image_comes_once_an_epoch_however_the_run_is_split_or_resumed(tmp_path, streaming):
    table().save_to_disk(tmp_path)
    data = source(dataset_name=tmp_path, streaming=streaming, max_train_steps=1)

    def shades(first_step, size, accumulation=1, rank=0, processes=1):
        batches = Batches(data, 0, ImageFormat((8, 8), 1), False, False, size, accumulation, Alone(rank, processes))
        batches = batches.iterate(first_step, 10)
        return [batch.pixels[:, 0, 0, 0].tolist() for batch in islice(batches, (10 - first_step) * accumulation)]

    whole = np.ravel(shades(0, 4))
    epochs = whole.reshape(4, 10)
    assert all(len(set(epoch)) == 10 for epoch in epochs) and list(epochs[0]) != list(epochs[1])
    assert np.array_equal(np.ravel(shades(7, 4)), whole[28:])
    assert np.array_equal(np.ravel(shades(0, 1, 2, rank=1, processes=2)), whole[1::2])


def test_noise_depends_on_the_place_alone():
    whole = noise_like(torch.empty(150, 3), 0, (1, 2))
    assert torch.equal(noise_like(torch.empty(80, 3), 60, (1, 2)), whole[60:140])
    assert len(whole.unique(dim=0)) == 150


def test_memory_stays_flat_at_ten_times_the_data(tmp_path):
    def peak(count):
        folder = tmp_path / str(count)
        folder.mkdir()
        for index in range(count):
            Image.new("RGB", (64, 64), index).save(folder / f"{index}.png")
        tracemalloc.start()
        survey(data := source(train_data_dir=folder))
        for _ in Batches(data, 0, ImageFormat((64, 64), 3), False, False, 16).iterate(0, count // 16):
            pass
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1000) < 1.5 * peak(100)


def test_data_scales():
    pixels = torch.stack([torch.full((1, 4, 4), value) for value in (-0.5, 0.5)])
    assert data_scales(pixels) == pytest.approx((0.5, 4.0))
