"""Importing the user's modules from known text: today's file or a stored copy, and never a .pyc."""

import linecache
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from runner.store.provenance.copies import Copy, path_of, read
from runner.store.provenance.own import is_own


class TextKeepingLoader(SourceFileLoader):
    """Keeps the text that it ran, since the file may change afterwards."""

    source: bytes | None = None

    def __init__(self, name: str, path: str, importer: "Importer") -> None:
        super().__init__(name, path)
        self.importer = importer

    def get_code(self, fullname: str | None) -> CodeType:
        real = os.path.realpath(self.path)
        self.source = source = (
            self.importer.stored_source(real) if real in self.importer.stored else Path(real).read_bytes()
        )
        self.importer.imported[real] = self.name
        if real in self.importer.stored:  # Tracebacks and `inspect` must show the lines that run.
            linecache.cache[self.path] = (len(source), None, decode_source(source).splitlines(True), self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


class Importer:
    def __init__(self, home: str, copy: Copy | None = None) -> None:
        self.home, self.copy = home, copy
        names = copy.manifest["files"] if copy else {}
        self.stored = {path_of(name, home): name for name in names if name.endswith(".py")}
        self.folders = {str(folder) for path in self.stored for folder in Path(path).parents}
        self._last_names = {Path(path).stem for path in (*self.stored, *self.folders)}
        self.imported: dict[str, str] = {}  # the module's name for each file

    def __reduce__(self) -> tuple[object, ...]:
        return _install, (self.home, self.copy)

    def stored_source(self, path: str) -> bytes:
        assert self.copy
        return self.copy.source(self.stored[path])

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = [
            finder for finder in sys.meta_path if not isinstance(finder, Importer) and hasattr(finder, "find_spec")
        ]
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        origin = found.origin if found else None
        if origin not in ("built-in", "frozen") and (last := name.rpartition(".")[2]) in self._last_names:
            # The file may be gone, so the copy is searched as Python would search the disk.
            stems = [os.path.abspath(os.path.join(entry, last)) for entry in (sys.path if path is None else path)]
            for stem in stems:
                for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                    if os.path.realpath(file) in self.stored:
                        return spec_from_file_location(name, file, loader=TextKeepingLoader(name, file, self))
                if origin and origin.startswith((f"{stem}.", stem + os.sep)):
                    break
            if not found and (folders := [stem for stem in stems if os.path.realpath(stem) in self.folders]):
                found = ModuleSpec(name, None, is_package=True)
                found.submodule_search_locations = folders
        if found and origin and type(found.loader) is SourceFileLoader and _is_own_file(origin):
            found.loader = TextKeepingLoader(name, origin, self)
        return found


def active_importer() -> Importer:
    return next(finder for finder in sys.meta_path if isinstance(finder, Importer))


def own_modules() -> dict[str, str]:
    """The real path of each imported module of the user's."""
    # getattr would make a lazy module load itself.
    modules = {name: module for name, module in sys.modules.copy().items() if issubclass(type(module), ModuleType)}
    files = {name: object.__getattribute__(module, "__dict__").get("__file__") for name, module in modules.items()}
    return {
        name: os.path.realpath(file) for name, file in files.items() if isinstance(file, str) and _is_own_file(file)
    }


def text_run(module: str) -> bytes | None:
    """The source text that a module was run from, if our importer loaded it."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    return loader.source if isinstance(loader, TextKeepingLoader) else None


@contextmanager
def importing(home: str, copy: Copy | None = None) -> Iterator[Importer]:
    """Inside, the user's modules come from `copy`, if there is one, with `__file__` where it was."""
    importer, aside = Importer(home, copy), {}
    if copy:
        loaded = {name: path for name, path in own_modules().items() if path in importer.stored and name != "__main__"}
        # They hold each other's classes, so if one is not the stored one, all are imported again.
        if any((text_run(name) or read(path)) != importer.stored_source(path) for name, path in loaded.items()):
            aside = {name: sys.modules.pop(name) for name in loaded}
    sys.meta_path.insert(0, importer)
    # A spawned process, such as a loader's worker, unpickles this before its target and its data set.
    inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    if copy:
        inherited[__name__] = importer
    try:
        yield importer
    finally:
        sys.meta_path.remove(importer)
        inherited.pop(__name__, None)
        if aside or (copy and any(text_run(name) != read(path) for path, name in importer.imported.items())):
            for name in importer.imported.values():  # The caller's later imports must get today's code.
                linecache.cache.pop(getattr(sys.modules.pop(name, None), "__file__", None) or "", None)
        sys.modules.update(aside)


def _install(home: str, copy: Copy | None) -> Importer:
    sys.meta_path.insert(0, importer := Importer(home, copy))
    return importer


def _is_own_file(file: str) -> bool:
    return file.endswith(".py") and os.path.isabs(file) and is_own(file) and is_own(os.path.realpath(file))
