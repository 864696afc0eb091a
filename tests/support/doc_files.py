"""Small stand-ins for the files that the manual's commands name. A page asks for them with `<!-- files: NAME -->`."""

from pathlib import Path

from tests.support.samples import write_folder

FILES = {
    "photos": lambda: write_folder("photos"),
    "book.txt": lambda: Path("book.txt").write_text("It was the best of times, it was the worst of times.\n" * 200),
}
