import html
import io
import json
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from runner.errors import RunError
from runner.stats import trackers
from runner.stats.media import send
from runner.stats.reporter import RunInfo, Tracker
from runner.stats.tensorboard import TensorBoard

TEXT = "<b>a</b> & *b* ![c](d) é\n\n```\n# e\n```\n    f_g_ </pre>"
RAMP = torch.tensor([[[0, 51], [102, 255]]], dtype=torch.uint8)


class Keeper:
    def images(self, step, name, content):
        self.got = content

    matrix = text = images


def sent(value):
    send(Tracker(keeper := Keeper()), 0, "x", value)
    return keeper.got


def info(start=0):
    return RunInfo(Path.cwd(), {}, start)


def pixels(png):
    return torch.tensor(np.array(Image.open(io.BytesIO(png)).convert("RGB"))).permute(2, 0, 1)


def send_each(tracker, step):
    for name, value in {"few": [RAMP, RAMP], "table": [[1, 2.5], [3, 4]], "said": TEXT}.items():
        send(tracker, step, name, value)
    tracker.call("scalars", step, {"loss": 0.5})


@pytest.mark.parametrize(
    "value",
    [
        RAMP,
        RAMP[None].numpy(),
        RAMP.flip(2).numpy()[:, :, ::-1],
        (RAMP / 255).requires_grad_(),
        (RAMP / 255).bfloat16(),
        RAMP / 10 - 3,
        [Image.fromarray(RAMP[0].numpy())],
        Image.fromarray(RAMP[0].numpy().astype("uint16") * 257),
    ],
)
def test_images_reach_the_logger_as_bytes(value):
    (image,) = sent(value)
    assert image.dtype == torch.uint8 and image.tolist() == RAMP.tolist()


def test_only_floats_outside_the_range_are_stretched_and_a_batch_together():
    assert sent(torch.full((1, 1, 1), 0.2))[0].item() == 51
    assert [x.item() for x in sent(torch.tensor([-1, 0, 4, torch.nan, torch.inf]).view(5, 1, 1, 1))] == [
        0,
        51,
        255,
        0,
        255,
    ]


def test_the_logger_gets_a_copy():
    (image,) = sent(original := RAMP.clone())
    original.zero_()
    assert image.equal(RAMP)


def test_a_figure_is_drawn_and_transparency_is_white():
    from matplotlib.figure import Figure

    (image,) = sent(Figure(figsize=(2, 1), dpi=50, facecolor="red"))
    assert image.shape == (3, 50, 100) and image[:, 9, 9].tolist() == [255, 0, 0]
    assert sent(Image.new("RGBA", (1, 1)))[0].flatten().tolist() == [255] * 3


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        (torch.eye(2, requires_grad=True), [[1, 0], [0, 1]]),
        (np.arange(3), [[0, 1, 2]]),
        ([torch.tensor(1), np.float32(2), True], [[1, 2, 1]]),
        ((torch.ones(2), [2, 3]), [[1, 1], [2, 3]]),
    ],
)
def test_a_matrix_or_a_vector_is_rows_of_floats(value, rows):
    assert (found := sent(value)) == rows and all(type(x) is float for row in found for x in row)


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"a": 1},
        b"x",
        ["a"],
        [[1], [2, 3]],
        [RAMP, 1],
        torch.zeros(8, 8, 3),
        RAMP.long(),
        np.array(["a"]),
        [[[1]]],
    ],
)
def test_anything_else_is_refused_even_without_a_logger(value):
    with pytest.raises(RunError, match=r'(?s)"odd".*\(N, C, H, W\)'):
        send(Tracker(), 0, "odd", value)


@pytest.mark.parametrize("component", [None, object()])
def test_a_logger_without_the_method_is_reported_once_for_each_name(component, caplog):
    tracker = Tracker(component)
    for step in range(3):
        send_each(tracker, step)
    assert [re.search('"(.*)"', message)[1] for message in caplog.messages] == ["few", "table", "said"]


def test_tensorboard_shows_each_form():
    send_each(tracker := Tracker(TensorBoard(info())), 3)
    send(tracker, 3, "many", torch.arange(10, dtype=torch.uint8).view(10, 1, 1, 1).expand(10, 3, 4, 4))
    send(tracker, 3, "none", torch.zeros(0, 3, 4, 4))
    tracker.call("close", "finished")
    board = EventAccumulator("tensorboard").Reload()
    images = {tag: pixels(board.Images(tag)[0].encoded_image_string) for tag in board.Tags()["images"]}
    assert set(images) == {"few/0", "few/1", "many", "table/heat_map"} and images["few/1"].equal(RAMP.expand(3, 2, 2))
    assert images["many"][0, ::6, ::6].flatten()[:10].tolist() == list(range(10))
    corners = images["table/heat_map"][0, ::128, ::128].flatten().tolist()
    assert corners == sorted(set(corners), reverse=True) and len(corners) == 4
    table, said = (make_ndarray(board.Tensors(tag)[0].tensor_proto) for tag in ("table", "said"))
    assert table.astype(float).tolist() == [[1, 2.5], [3, 4]]
    for markdown in (True, False):
        assert html.unescape(re.fullmatch("<pre>([^<]*)</pre>", text_array_to_html(said, markdown))[1]) == TEXT


def test_a_resume_takes_later_media_out_of_tensorboard_and_no_earlier_row():
    tracker = Tracker(TensorBoard(info()))
    for step in range(4):
        send(tracker, step + 1, "ahead", "x")
        send_each(tracker, step)
    tracker.call("close", "interrupted")
    TensorBoard(info(start=2)).close("finished")
    board = EventAccumulator(str(min(Path("tensorboard").iterdir()))).Reload()
    kept = (board.Scalars("loss"), board.Images("few/0"), board.Tensors("said"), board.Tensors("ahead"))
    assert [[event.step for event in events] for events in kept] == [[0, 1], [0, 1], [0, 1], [1]]


def test_mlflow_keeps_each_form_once_across_a_resume(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for _ in range(2):
        send_each(tracker := Tracker(trackers.MLflow(info(), tracking_uri=f"sqlite:///{Path.cwd()}/store.db")), 3)
        send(tracker, 3, "../é", [[1]])
        tracker.call("close", "finished")
    assert not [entry for entry in caplog.records if entry.name.startswith("runner")]
    (files,) = Path().rglob("artifacts")
    assert (files / "text/said/00000003.txt").read_text(encoding="utf-8") == TEXT
    assert np.loadtxt(files / "matrices/table/00000003.csv", delimiter=",").tolist() == [[1, 2.5], [3, 4]]
    assert len(list(files.glob("matrices/*"))) == 2
    (image,) = files.glob("images/few?1*.png")
    assert pixels(image.read_bytes()).equal(RAMP.expand(3, 2, 2))


def test_wandb_offline_keeps_each_form(monkeypatch, caplog):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, os.getcwd())
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    import wandb

    send_each(tracker := Tracker(trackers.WandB(info(), mode="offline")), 3)
    tracker.call("close", "finished")
    wandb.teardown()
    assert not [entry for entry in caplog.records if entry.name.startswith("runner")]
    (files,) = Path().glob("wandb/offline-run-*/files/media")
    assert html.escape(TEXT) in next(files.glob("html/said_*")).read_text(encoding="utf-8")
    assert json.loads(next(files.glob("table/table_*")).read_text())["data"] == [[1, 2.5], [3, 4]]
    assert pixels(next(files.glob("images/few_*")).read_bytes()).equal(RAMP.expand(3, 2, 2))


def test_media_that_a_service_cannot_take_cost_no_numbers(monkeypatch, caplog):
    monkeypatch.setattr(trackers, "_MEDIA_BYTES", 10)
    back, got = threading.Event(), []

    class Slow(trackers.RemoteWithMedia):
        def connect(self):
            back.wait(30)

        def send(self, step, values):
            got.append(step)

        def send_images(self, step, name, images):
            raise OSError("no store for files")

        def send_text(self, step, name, text):
            got.append(text)

        def finish(self, status):
            got.append(status)

    tracker = Tracker(Slow())
    send(tracker, 0, "image", RAMP)
    for step in range(3):
        send(tracker, step, "said", "eight ch")
        tracker.call("scalars", step, {"loss": 1.0})
    back.set()
    tracker.call("close", "finished")
    assert got == ["eight ch", 0, 1, 2, "finished"]
    behind, broken = caplog.messages
    assert '"said"' in behind and "behind" in behind and "no store for files" in broken
