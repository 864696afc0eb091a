import errno
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

from runner.data.images.folder import ImageFolder
from runner.data.images.preprocessing import Preprocessing
from runner.loader.augment import Augment
from runner.loader.byte_images import in_bytes
from runner.loader.multi_epoch import MultiEpoch
from runner.loader.order import Order
from runner.loader.source import Source
from runner.system.seeding import reseed
from tests.support.runs import assert_same_run, callback, record, weights

RUN = ["data=image_folder", "data.root=photos", "data.size=16", "data.min_crop_area=0.6", "data.augment.flip=true"]
RUN += ["model.hidden=[4]", "loader.batch_size=4", "trainer.epochs=3", "trainer.threads=1", "trainer.device=cpu"]
RUN += ["logger=none"]


@pytest.fixture(autouse=True)
def photos(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    for number in range(10):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        photo(number).save(f"photos/{number % 2}/{number}.jpg")


def photo(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(25, 35, 3), dtype=np.uint8)).resize(
        (140, 100)
    )


def folder(**options):
    return ImageFolder("photos", "all", **{"size": 16, "reduce_jpegs": True} | options)


def entries():
    return sorted(path for path in Path("cache").glob("runner/images/*/*"))


def by_torchvision(path, side):
    with Image.open(path) as image:
        if side:
            image.draft(None, (side, side))
        return v2.functional.pil_to_tensor(v2.CenterCrop(16)(v2.Resize(16)(image))) / 255


def test_a_large_jpeg_is_decoded_at_reduced_size_unless_that_is_off():
    reduced, whole = folder(), folder(reduce_jpegs=False)
    assert torch.equal(reduced[0][0], by_torchvision(reduced.files[0], 16))
    assert torch.equal(whole[0][0], by_torchvision(whole.files[0], None))
    assert 0 < (reduced[0][0] - whole[0][0]).abs().mean() < 0.03


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, (35, 25)), ({"min_crop_area": 0.25}, (70, 50)), ({"transforms": [v2.RandomCrop(90)]}, (140, 100))],
)
def test_no_crop_is_enlarged_and_transforms_that_count_pixels_get_them_all(options, size, monkeypatch):
    seen, transpose = [], ImageOps.exif_transpose
    monkeypatch.setattr("PIL.ImageOps.exif_transpose", lambda image: seen.append(image.size) or transpose(image))
    folder(**options)[0]
    assert seen == [size]


@pytest.mark.parametrize("options", [{}, {"min_crop_area": 0.6}, {"transforms": [v2.ColorJitter(0.5)]}])
def test_the_cache_changes_no_pixel_and_spares_the_decoder(options, monkeypatch):
    def read(**more):
        reseed(0)
        return torch.stack([image for image, _ in folder(verify=False, **options, **more)])

    expected = read(cache=False)
    assert not entries() and torch.equal(read(), expected) and len(entries()) == 10
    monkeypatch.setattr("PIL.Image.open", None)
    assert torch.equal(read(), expected)


def test_a_changed_image_and_a_torn_entry_are_decoded_anew():
    data = folder()
    data[0]
    photo(99).save(data.files[0])
    expected = by_torchvision(data.files[0], 16)
    assert torch.equal(data[0][0], expected)
    for spoil in (lambda content: b"", lambda content: content[:-3], lambda content: bytes(64) + content[64:]):
        for entry in entries():
            entry.write_bytes(spoil(entry.read_bytes()))
        assert torch.equal(data[0][0], expected)


def test_auto_keeps_only_reduced_images_that_fit(monkeypatch):
    folder(size=64)[0]
    with monkeypatch.context() as patch:
        patch.setattr("runner.data.images.pixel_cache._SHARE", 1e-12)
        folder()[0]
    assert not entries()
    folder(size=64, cache=True)[0]
    assert len(entries()) == 1


def test_a_full_disk_costs_only_the_cache(monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    data = folder()
    monkeypatch.setattr(Path, "replace", full)
    assert all(torch.equal(data[index][0], by_torchvision(data.files[index], 16)) for index in range(3))
    assert caplog.text.count("data.cache: cannot write") == 1 and not entries()


@pytest.mark.parametrize("augment", [Augment(), Augment(True), Augment(True, 2)])
@pytest.mark.parametrize("transform", [None, v2.RandomApply([v2.PILToTensor()]), v2.RandomApply([v2.Grayscale()])])
def test_batches_that_travel_as_bytes_end_as_the_items_do(augment, transform):
    data = folder(transforms=[transform], min_crop_area=0.6)
    data.use_preprocessing(Preprocessing(16, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.7)))
    source = Source(data, Order(10, 8), augment=augment)
    assert transform or in_bytes(source)[0].parts[0][0].batch[0].dtype == torch.uint8
    for step, batch in enumerate(MultiEpoch(source, torch.device("cpu"), 0).batches(0, 3)):
        torch.testing.assert_close(batch.parts[0][0], source[step].parts[0][0], atol=0, rtol=0, check_stride=True)


def test_bytes_are_normalised_to_the_bits_of_the_formula():
    wanted = Preprocessing(16, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    values = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).repeat(1, 3, 1, 1)
    assert torch.equal(wanted.from_bytes(values), wanted.normalise(values.float() / 255))


def test_a_subclass_keeps_its_own_items():
    class Negative(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return -image, label

    (batch,) = MultiEpoch(Source(Negative("photos", "all", size=16), Order(10, 8)), torch.device("cpu"), 0).batches(
        0, 1
    )
    assert batch.parts[0][0][0].max() <= 0


@pytest.mark.parametrize("more", [[], ["data.folds=2", "data.fold=0"]])
def test_a_run_is_the_same_with_workers_a_resume_and_no_cache(train, cli, more):
    plain = train(*more, "data.cache=false", base=RUN)
    assert "data.reduce_jpegs=false decodes them whole" in train.result.out and not entries()
    run = train(*more, "loader.num_workers=2", callback("Trip", at=3), code=143, base=RUN)
    cli("resume", run)
    assert_same_run(run, plain)
    assert entries()


def test_a_run_from_before_the_key_goes_on_with_whole_jpegs(train, cli):
    without = [f"~data.{name}reduce_jpegs" for name in ("train.", "val.", "predict.", "")]
    old = train(*without, callback("Trip", at=3), code=143, base=RUN)
    assert "reduce_jpegs" not in json.dumps(record(old)["config"])
    cli("resume", old)
    assert_same_run(old, train("data.reduce_jpegs=false", base=RUN))
    assert not torch.equal(weights(old)["head.weight"], weights(train(base=RUN))["head.weight"])
