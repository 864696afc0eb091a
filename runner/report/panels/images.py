"""The latest images that the best runs gave to TensorBoard."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runner.report.panels import Panel
from runner.report.panels.study import Study
from runner.stats.event_files import read_records

_MOST_RUNS, _MOST_EACH = 4, 6
_MOST_READ = 24  # runs whose event files are searched
_MOST_BYTES, _SIDE = 150_000, 640  # A larger file is shrunk to this many pixels.
_PNG = b"\x89PNG\r\n\x1a\n"


def draw(study: Study) -> Iterator[Panel]:
    pictures: list[tuple[str, str]] = []
    seen: set[bytes] = set()
    shown = unfit = 0
    for row in study.board.rows[:_MOST_READ]:
        run = next((run for run in row.runs if run.status == "finished"), row.runs[0])
        before = len(pictures)
        fresh = {tag: image for tag, image in _latest(Path(run.path)).items() if image[1] not in seen}
        seen.update(content for _, content in fresh.values())
        for tag in _chosen(list(fresh)):
            step, content = fresh[tag]
            if address := _data_uri(content):
                step += not tag.startswith("inputs/")  # The steps done, as in the table. The inputs precede the first.
                pictures.append((f"{tag}, step {step:,}, {study.name(run.path)}", address))
            else:
                unfit += 1
        if (shown := shown + (len(pictures) > before)) == _MOST_RUNS:
            break
    note = (
        f"The latest under each name, from up to {_MOST_RUNS} of the best settings and up to {_MOST_EACH} of each, "
        "with none twice. TensorBoard has them all. They are part of this file, so whoever gets it sees them."
    )
    if unfit:
        note += f" Skipped as damaged, or as too large where Pillow is not installed: {unfit}."
    if pictures or unfit:
        yield Panel("Images", note, pictures=pictures)


def _chosen(tags: list[str]) -> list[str]:
    """One of each name before a second of any. The samples of the inputs, which nobody asked for, come last."""
    turns: Counter[str] = Counter()
    order = {}
    for tag in tags:
        name, _, index = tag.rpartition("/")
        name = name if index.isdecimal() else tag
        order[tag] = (turns[name], name == "inputs")
        turns[name] += 1
    first = sorted(tags, key=order.__getitem__)[:_MOST_EACH]
    return sorted(first, key=lambda tag: (order[tag][1], tags.index(tag)))


def _latest(run: Path) -> dict[str, tuple[int, bytes]]:
    """Each tag's step and PNG file."""
    found: dict[str, tuple[int, bytes]] = {}
    for path in sorted(run.glob("tensorboard/events.out.tfevents.*")):
        for _, record in read_records(path):
            if _PNG in record:
                from google.protobuf.message import DecodeError
                from tensorboard.compat.proto.event_pb2 import Event

                with suppress(DecodeError):
                    event = Event.FromString(record)
                    for value in event.summary.value:
                        if value.HasField("image"):
                            found[value.tag] = event.step, value.image.encoded_image_string
    return found


def _data_uri(content: bytes) -> str | None:
    kind = "png"
    if len(content) > _MOST_BYTES:
        try:
            from PIL import Image

            image = Image.open(io.BytesIO(content), formats=["PNG"]).convert("RGB")
        except Exception:  # Pillow has many errors for a damaged file, and none of them should cost the report.
            return None
        side = _SIDE
        while len(content) > _MOST_BYTES:
            image.thumbnail((side, side))
            image.save(file := io.BytesIO(), "JPEG", quality=85)
            kind, content, side = "jpeg", file.getvalue(), side * 3 // 4
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
