"""Images whose classes are in a CSV file."""

import logging
import re
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner.data.images.reading import list_images
from runner.data.images.split_folders import split_named
from runner.data.text_files import nfc
from runner.errors import ConfigError, require

if TYPE_CHECKING:
    from runner.data.tables.sheet import Sheet
    from runner.data.tables.tags import Tags

log = logging.getLogger(__name__)
LabelColumn = str | Sequence[str | int] | None
ByClass = dict[str, list[Path]]
_USUAL = ("label", "labels", "class", "category", "target")
_WHOLE = re.compile(r"(-?\d+)(?:[.,]0+)?")
_FRACTION = re.compile(r"-?\d*[.,]\d+")
_FEW_CLASSES = 20


class Listing(dict[str, ByClass]):
    """The images by split and class."""

    groups: dict[Path, str] | None = None  # each image's, if the table has the column of data.split_by
    # With several classes for an image, all images are under the class "". These give the classes, and each one's rows.
    tags: "Tags | None" = None
    rows: dict[Path, list[int]]


def labels_file(root: Path, labels: str) -> Path:
    path = Path(labels).expanduser()
    found = [place for place in (root / path, path) if place.is_file()]
    if not found:
        raise ConfigError(f"data.labels: there is no file {labels}, in {root} or in the working directory.")
    with found[0].open("rb") as file:
        if not file.read(4096).strip(BOM_UTF8 + b" \t\r\n"):
            raise ConfigError(f"data.labels: {found[0]} is empty. It needs a header, and a row for each image.")
    return found[0]


def labelled_images(
    root: Path,
    labels: str,
    file_column: str | None = None,
    label_column: LabelColumn = None,
    announce: bool = False,
    split_by: str | int | None = None,
    multilabel: bool = False,
    known: Sequence[str] | None = None,
) -> Listing:
    """The images by split and class. One in no split's folder is for "train". The order of rows does not matter."""
    path = labels_file(root, labels)
    require("polars", "tables")
    from runner.data.tables.files import read_sheet
    from runner.data.tables.row_split import group_names
    from runner.data.tables.tags import column_names, is_flags, read_tags

    by = "" if split_by is None else str(split_by)
    named = column_names("data.label_column", label_column) if label_column else []
    sheet = read_sheet(path, [name for name in (file_column, *named, announce and by) if name])
    sheet.columns = {name: sheet.text(name) for name in sheet.columns}
    images = _Images(root, split_named(path.stem))
    file_column = file_column or _file_column(sheet, images, named)
    if multilabel and not label_column and not any(name.lower() in _USUAL for name in sheet.columns):
        label_column = [name for name in sheet.columns if name not in (file_column, by) and is_flags(sheet, name)]
    label_column = label_column or _label_column(sheet, file_column, by)
    named = column_names("data.label_column", label_column)
    if by in named:
        raise ConfigError(
            f'data.split_by: "{by}" has the classes, so none would be on both sides. Name another column.'
        )
    if file_column in named:
        raise ConfigError(f'data.file_column and data.label_column are both "{file_column}". Name two columns.')
    if images.named(file_column):
        raise ConfigError(f'{path} has no header: "{file_column}" is an image. Add a first row such as id,label.')
    files, found = images.listed(sheet, file_column), Listing()
    if multilabel or not isinstance(label_column, str):
        found.rows = {}
        for index, file in enumerate(files):
            found.rows.setdefault(file, []).append(index)
        # A table with a row for each of an image's classes has whole names in its cells.
        is_long = len({*zip(files, sheet.columns[named[0]], strict=True)}) > len(found.rows)
        found.tags = read_tags(sheet, label_column, known, whole=is_long)
    names = [""] * len(files) if found.tags else _class_names(sheet, named[0])
    first: dict[Path, int] = {}
    for index, file in enumerate(files):
        if names[other := first.setdefault(file, index)] != names[index]:
            raise ConfigError(
                f'{sheet.where(index, named[0])}: {file} is "{names[index]}" here and "{names[other]}" in row '
                f"{sheet.rows[other]}. Remove a row, or use task=multilabel for several classes."
            )
    classes = sorted(set(names))
    if all(map(_WHOLE.fullmatch, classes)):
        classes.sort(key=int)
    if by and (groups := group_names(sheet, by, required=announce)) is not None:
        found.groups = _by_image(sheet, by, files, groups.tolist())
    place = {name: number for number, name in enumerate(classes)}
    for file in sorted(first, key=lambda file: (place[names[first[file]]], file)):
        found.setdefault(images.splits[file], {}).setdefault(names[first[file]], []).append(file)
    if announce:
        unread = [name for name in sheet.columns if name not in (file_column, *named, by)]
        rest = f" It ignores {', '.join(unread[:10])}." if unread else ""
        shown = ", ".join(f'"{name}"' for name in named[:10]) + ", ..." * (len(named) > 10)
        log.info(f'data.labels reads images from "{file_column}" and classes from {shown} of {path}.{rest}')
        if not found.tags and (repeats := len(files) - len(first)):
            log.warning(f"{path}: {repeats} rows repeat an earlier one, and are skipped.")
        if lost := [file for file, split in images.splits.items() if split in found and file not in first]:
            log.warning(f"{len(lost)} images have no row in {path} and are skipped, such as {lost[0]}.")
        if found.tags:
            found.tags.announce()
        else:
            _warn_about_classes(sheet, named[0], names)
    return found


def _by_image(sheet: "Sheet", column: str, files: Sequence[Path], groups: Sequence[str]) -> dict[Path, str]:
    found: dict[Path, str] = {}
    for index, (file, group) in enumerate(zip(files, groups, strict=True)):
        if found.setdefault(file, group) != group:
            raise ConfigError(
                f'{sheet.where(index, column)}: {file} is in the group "{group}" here and in "{found[file]}" in an '
                "earlier row. Remove a row."
            )
    return found


class _Images:
    """The images under `root`, indexed by each ending of their path, with and without the extension."""

    def __init__(self, root: Path, meant: str | None) -> None:
        parts = {file: nfc(file.relative_to(root).as_posix()).split("/") for file in list_images(root, quiet=True)}
        tops = {top: split_named(top) for top in {path[0] for path in parts.values() if len(path) > 1}}
        self.root, self.splits = root, {file: tops.get(path[0]) or "train" for file, path in parts.items()}
        self.is_meant = meant in self.splits.values()
        self.home = meant if meant and self.is_meant else "train"
        stems = {file.stem for file, split in self.splits.items() if split == self.home}
        # Where train/ and test/ both count from 1, a bare id must never reach the wrong folder.
        apart = {split for file, split in self.splits.items() if split != self.home and file.stem in stems}
        self.namesakes = {file.stem: file for file, split in self.splits.items() if split in apart}
        self.files: dict[str, list[Path]] = {}
        for file, path in parts.items():
            for start in range(1 if self.splits[file] in apart else len(path)):
                name = "/".join(path[start:])
                for key in (name, name.rpartition(".")[0]):
                    self.files.setdefault(key, []).append(file)

    def named(self, cell: str) -> list[Path]:
        name = nfc(cell).replace("\\", "/").removeprefix("./")
        if name in self.files:
            return self.files[name]
        if whole := _WHOLE.fullmatch(name):  # The id 7, saved as 7.0
            return self.files.get(whole[1], [])
        # A path from a folder above, or from another machine, counts from where it enters the root.
        _, enters, inside = f"/{name}".rpartition(f"/{self.root.absolute().name}/")
        return self.files.get(inside, []) if enters else []

    def listed(self, sheet: "Sheet", column: str) -> list[Path]:
        cells = sheet.columns[column]
        found = [self.named(cell) for cell in cells]
        for index, files in enumerate(found):
            if not files:
                raise ConfigError(
                    f'{sheet.where(index, column)}: there is no image "{cells[index]}" in {self.root}. Rows without '
                    f"an image: {found.count([])} of {len(found)}. Correct or remove them, or set data.root."
                )
            if len(files) > 1:
                raise ConfigError(
                    f'{sheet.where(index, column)}: "{cells[index]}" may be {files[0]} or {files[1]}. '
                    "Write its folder and extension, or name the one folder in data.root."
                )
        is_bare = not any("/" in cell or "\\" in cell for cell in cells)
        if is_bare and not self.is_meant and all(file.stem in self.namesakes for (file,) in found):
            raise ConfigError(
                f"{sheet.path} fits the images in both {found[0][0].parent} and "
                f"{self.namesakes[found[0][0].stem].parent}. Name the one folder in data.root."
            )
        return [file for (file,) in found]


def _file_column(sheet: "Sheet", images: _Images, label_columns: list[str]) -> str:
    # Distinct cells, since the labels 0 and 1 also name 0.jpg and 1.jpg.
    hits = {
        name: sum(bool(images.named(cell)) for cell in set(cells))
        for name, cells in sheet.columns.items()
        if name not in label_columns
    }
    if not any(hits.values()):
        shown = ", ".join(f'"{cells[0]}"' for cells in list(sheet.columns.values())[:5])
        raise ConfigError(
            f"No column of {sheet.path} names images in {images.root}: it begins {shown}. Check data.root."
        )
    best, *ties = (name for name, count in hits.items() if count == max(hits.values()))
    for other in ties:
        if list(map(images.named, sheet.columns[other])) != list(map(images.named, sheet.columns[best])):
            raise ConfigError(f'{sheet.path}: both "{best}" and "{other}" name images. Choose with data.file_column.')
    return best


def _label_column(sheet: "Sheet", file_column: str, by: str) -> str:
    others = [name for name in sheet.columns if name not in (file_column, by)]
    if not others:
        raise ConfigError(f'{sheet.path} has no column of labels beside "{file_column}". Add one.')
    chosen = others if len(others) == 1 else [name for name in others if name.lower() in _USUAL]
    if len(chosen) != 1:
        raise ConfigError(
            f"{sheet.path}: name the column that has each image's class in data.label_column. "
            f"It has {', '.join(others[:20])}. For a column of 0 and 1 for each class, use task=multilabel."
        )
    return chosen[0]


def _class_names(sheet: "Sheet", column: str) -> list[str]:
    names = [nfc(cell) for cell in sheet.columns[column]]
    if "" in names:
        raise ConfigError(
            f"{sheet.where(names.index(''), column)} is empty. Give the image a class, or remove the row."
        )
    wholes = {name: _WHOLE.fullmatch(name) for name in set(names)}
    if all(wholes.values()):  # pandas writes 1 as 1.0 in a column that had a gap.
        plain = {name: match[1] for name, match in wholes.items() if match}
        return [plain[name] for name in names]
    if len(wholes) > _FEW_CLASSES and all(match or _FRACTION.fullmatch(name) for name, match in wholes.items()):
        raise ConfigError(
            f'{sheet.path}: "{column}" holds continuous numbers, but data.labels needs classes. Set data.label_column.'
        )
    return names


def _warn_about_classes(sheet: "Sheet", column: str, names: Sequence[str]) -> None:
    classes = dict.fromkeys(names)
    spellings: dict[str, str] = {}
    for name in classes:
        words = re.split(r"[\s,;|]+", name)
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            doubt = f'"{name}" and "{other}" are two classes. If they are one, spell them alike.'
        elif len(words) > 1 and all(word in classes for word in words):
            doubt = f'"{name}" is read as a class of its own. For several classes in an image, use task=multilabel.'
        elif name.casefold() in ("na", "n/a", "#n/a", "nan", "null", "?", "-"):
            doubt = f'"{name}" is read as a class. If it marks a missing label, remove its rows.'
        else:
            continue
        log.warning(f"{sheet.where(names.index(name), column)}: {doubt}")
        return
    if len(classes) > max(_FEW_CLASSES, len(names)) / 2:
        log.warning(
            f'{sheet.path}: "{column}" gives {len(classes)} classes to {len(names)} rows. Check data.label_column.'
        )
