import json

import pytest
from PIL import Image
from test_data import Alone, table

import diffusers_schedules as ds
from diffusers_schedules.training.batches import Batches
from diffusers_schedules.training.data import Partition, open_data
from diffusers_schedules.training.images import ImageFormat
from diffusers_schedules.training.processes import Team
from diffusers_schedules.training.sources import Stream


def images(root, names):
    for name in names.split() if isinstance(names, str) else names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(root / name, "PNG")
    return root


def data_of(team=None, **settings):
    return open_data(ds.TrainingSettings(**settings), False, Partition(), team or Team())


def trained(root, flag="train_data_dir", **settings):
    return {r.name.removeprefix(f"{root}/"): r.label for r in data_of(**{flag: root}, **settings).training}


@pytest.mark.parametrize("flag", ["train_data_dir", "dataset_name"])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train/a.png test/b.png preview.png", {"train/a.png": None}),
        ("train/x/a.png test/x/b.png extra/c.png backup.zip", {"train/x/a.png": "x"}),
        ("Train/a.png TEST/b.png Val/c.png", {"Train/a.png": None}),
        ("training_set/a.png test_set/b.png", {"training_set/a.png": None}),
        ("train2017/a.png val2017/b.png", {"train2017/a.png": None}),
        ("train_images/a.png test/b.png", {"train_images/a.png": None}),
        ("trainA/a.png testA/b.png", {"trainA/a.png": None}),
        ("cat/train/a.png cat/test/b.png dog/train/c.png", {"cat/train/a.png": "cat", "dog/train/c.png": "dog"}),
        ("train/valid/a.png train/invalid/b.png", {"train/valid/a.png": "valid", "train/invalid/b.png": "invalid"}),
        ("car/a.png train/b.png", {"car/a.png": "car", "train/b.png": "train"}),
        ("toy_train/a.png test_tube/b.png", {"toy_train/a.png": "toy_train", "test_tube/b.png": "test_tube"}),
    ],
)
def test_only_the_training_split_is_trained_on(tmp_path, flag, files, expected):
    assert trained(images(tmp_path, files), flag) == expected


@pytest.mark.parametrize("folders", [("train/", "test/"), ("", "")])
def test_one_metadata_file_for_all_splits(tmp_path, folders):
    rows = [{"file_name": f"{at}{n}.png", "label": n, "split": s} for at, n, s in zip(folders, "ab", ("Train", "test"))]
    images(tmp_path, [row["file_name"] for row in rows])
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert trained(tmp_path) == {rows[0]["file_name"]: "a"}
    assert trained(tmp_path, split="test") == {rows[1]["file_name"]: "b"}


def test_strays_and_ambiguities_are_named(tmp_path):
    assert (
        "extra/c.png" in data_of(train_data_dir=images(tmp_path / "a", "train/a.png test/b.png extra/c.png")).notes[1]
    )
    with pytest.raises(ValueError, match="test is named like held-out data"):
        trained(images(tmp_path / "b", "cats/a.png test/b.png"))


def test_a_split_that_is_not_there_is_refused(tmp_path):
    table().save_to_disk(tmp_path / "saved")
    table().to_parquet(tmp_path / "one.parquet")
    for place in ({}, {"train_data_dir": images(tmp_path / "flat", "a.png")}):
        with pytest.raises(ValueError, match="no split 'test'; its splits are: train"):
            data_of(**place, split="test")
    for name in ("saved", "one.parquet"):
        with pytest.raises(ValueError, match="no split 'test'; its splits are: train"):
            data_of(dataset_name=tmp_path / name, split="test", cache_dir=tmp_path / "cache")
    assert len(data_of(dataset_name=tmp_path / "one.parquet", split="train[:3]", cache_dir=tmp_path).training) == 3


def test_parquet_folders_in_any_spelling(tmp_path):
    table(5).to_parquet(tmp_path / "data/Train/0.parquet"), table(2).to_parquet(tmp_path / "data/Test/0.parquet")
    assert len(data_of(dataset_name=tmp_path / "data", cache_dir=tmp_path / "cache").training) == 5


@pytest.mark.parametrize(("count", "held_out"), [(99, 0), (100, 8), (300, 15)])
def test_validation_images_are_never_trained_on(tmp_path, count, held_out):
    data = data_of(train_data_dir=images(tmp_path, [f"{index}.png" for index in range(count)]))
    assert len(data.validation) == held_out and len(data.training) == count - held_out
    assert len({record.name for record in (*data.training, *data.validation)}) == count


def test_no_class_is_held_out_whole(tmp_path):
    data = data_of(train_data_dir=images(tmp_path, [f"{index}/a.png" for index in range(100)]), class_conditional=True)
    assert len(data.training) == 100 and not data.validation


def test_the_validation_split_is_used_if_it_can_be_and_the_test_split_never(tmp_path):
    images(tmp_path, [*(f"train/x/{index}.png" for index in range(100)), "val/a.png", "test/x/b.png"])
    data = data_of(train_data_dir=tmp_path)
    assert [record.name for record in data.validation] == [f"{tmp_path}/val/a.png"] and len(data.training) == 100
    data = data_of(train_data_dir=tmp_path, class_conditional=True)
    assert all("/train/" in record.name for record in data.validation) and len(data.training) == 92
    assert not data_of(train_data_dir=tmp_path, split="val").validation


def shaded_stream(folder, sizes):
    """Parquet shards whose images have the shades 0, 1, 2 …"""
    rows = table(sum(sizes), step=1)
    for shard, size in enumerate(sizes):
        rows.select(range(start := sum(sizes[:shard]), start + size)).to_parquet(folder / f"data/{shard}.parquet")
    return {"dataset_name": folder / "data", "streaming": True, "max_train_steps": 1, "cache_dir": folder / "cache"}


def shades(batch):
    return ((batch.pixels[:, 0, 0, 0] + 1) * 127.5).round().int().tolist()


def test_a_stream_never_gives_its_held_out_images(tmp_path):
    data = data_of(**shaded_stream(tmp_path, [120]))
    batches = Batches(data.training, 0, ImageFormat((8, 8), 1), False, False, 224)
    seen, held_out = shades(next(batches.iterate(0, 1))), shades(batches.collate(data.validation, 0, 0))
    assert len(held_out) == 8 and sorted(seen) == sorted([*{*range(120)} - {*held_out}] * 2)


def test_each_process_reads_only_its_own_shards_and_resumes_exactly(tmp_path, monkeypatch):
    settings, read, record = shaded_stream(tmp_path, [4, 4, 4]), [], Stream._record
    monkeypatch.setattr(Stream, "_record", lambda *arguments: read.append(1) or record(*arguments))

    def run(rank, first, last):
        data = data_of(team := Alone(rank, 2), **settings)
        batches = Batches(data.training, 0, ImageFormat((8, 8), 1), False, False, 2, 1, team, data.partition.readers)
        read.clear()
        return [shade for _, batch in zip(range(first, last), batches.iterate(first, last)) for shade in shades(batch)]

    assert sorted(run(1, 0, 2)) == [4, 5, 6, 7] and len(read) == 4
    assert sorted(run(0, 0, 4)) == [0, 1, 2, 3, 8, 9, 10, 11]
    assert sorted(run(0, 0, 6) + run(1, 0, 6)) == sorted([*range(12)] * 2)
    assert run(1, 15, 20) == run(1, 0, 20)[30:]


def test_an_unread_image_may_be_in_colour(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers_schedules.training.survey.PEEK", 2)
    images(tmp_path, "a.png b.png c.png")
    assert [data_of(train_data_dir=tmp_path, check_images=check).channels for check in (True, False)] == [1, 3]
