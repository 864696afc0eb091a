"""Each rank writes its own shards, straight from the live tensors, through torch.distributed.checkpoint."""

import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from runner.checkpoint.shards.folders import ELSEWHERE, SHARDS, Index, checksum, require_files, sync_folder
from runner.checkpoint.shards.lazy_tensor import is_dense
from runner.checkpoint.shards.tree import KeyPath, grows_with_model, mapped
from runner.errors import RunError
from runner.parallel.group import Group
from runner.system.files import write_error
from runner.tensors.copies import snapshot
from runner.tensors.sharded import is_sharded, local, own_rows

_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool}
_TYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2}
# The writer holds a file twice over in memory, so a rank's part goes into many.
_FILES, _SMALLEST_FILE = 64, 4 * 2**20


def write_shards(checkpoints: Path, content: dict[str, Any], group: Group) -> dict[str, Any]:
    """Every rank of `group` calls this with the live state. Gives a copy of the rest, for the `.pt` file."""
    tensors: dict[str, Tensor] = {}
    index: Index = {"folder": group.gather(f"{content['step']}-{secrets.token_hex(4)}")[0], "files": {}, "tensors": {}}

    def take(place: KeyPath, value: Any) -> Any:
        by_rows = own_rows(value) is not None if is_sharded(value) else is_dense(value)
        if not (by_rows and grows_with_model(place) and value.dtype in _TYPES and value.numel()):
            return value
        key = "/".join(map(str, place))
        if key in tensors:
            return value
        tensors[key], index["tensors"][key] = value.detach(), (place, tuple(value.shape), value.dtype)
        return ELSEWHERE

    rest = mapped(content, take)
    rest["model"] = snapshot(rest["model"], "model")
    rest["state"] = {name: snapshot(part, name) for name, part in rest["state"].items()}
    folder = checkpoints / SHARDS / index["folder"]
    with _all_or_nothing(folder, group):
        own = _save(tensors, folder, group)
    with _all_or_nothing(folder, group):
        files = {name: ((folder / name).stat().st_size, checksum(folder / name)) for name in own}
        sync_folder(folder)
    index["files"] = {name: facts for each in group.gather(files) for name, facts in each.items()}
    with _all_or_nothing(folder, group):
        if group.leader:
            _require_shared(folder, index)
    return rest | {"shards": index}


def _save(tensors: dict[str, Tensor], folder: Path, group: Group) -> set[str]:
    """Gives the names of this rank's files."""
    writer = _Writer(str(folder), _file_numbers(tensors), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # Or it asks for a stream of the machine's accelerator, also in a run on the CPU.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # One process is meant to.
            dcp.save(tensors, storage_writer=writer, planner=_Planner(), no_dist=group.size == 1)
    except dcp.CheckpointException as error:  # It is not an `Exception`, so no caller would record it.
        raise next(iter(error.failures.values()))[0] from None
    return writer.written


@contextmanager
def _all_or_nothing(folder: Path, group: Group) -> Iterator[None]:
    """If one rank cannot write, all fail, and the disk gets its space back."""
    own = None
    try:
        yield
    except OSError as error:
        own = str(write_error(folder, error))
    except RunError as error:
        own = str(error)
    if message := next(filter(None, group.gather(own)), None):
        shutil.rmtree(folder, ignore_errors=True)
        raise RunError(message)


def _require_shared(folder: Path, index: Index) -> None:
    try:
        require_files(folder, index)
    except ValueError as error:
        raise RunError(
            f"The first rank does not see what the others wrote to {folder}. "
            "Put the run on a shared file system, or set checkpoint.sharded=false."
        ) from error


def _file_numbers(tensors: dict[str, Tensor]) -> dict[str, int]:
    sizes = {key: local(tensor).nbytes for key, tensor in tensors.items()}
    limit = max(_SMALLEST_FILE, sum(sizes.values()) // _FILES)
    numbers, number, filled = {}, 1, 0
    for key, size in sizes.items():
        if filled and filled + size > limit:
            number, filled = number + 1, 0
        numbers[key], filled = number, filled + size
    return numbers


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        # Buffers can differ between ranks, and the leader's are the ones to save.
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._seen: set[int] = set()

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        """Makes tensors contiguous and separates tied weights, as safetensors requires."""
        tensor = super().resolve_data(write_item)
        assert isinstance(tensor, Tensor)
        if not tensor.is_cpu:  # The writer needs it on the host, and that copy is tied to nothing.
            return tensor.to("cpu", memory_format=torch.contiguous_format)
        if (address := tensor.untyped_storage().data_ptr()) in self._seen:
            return tensor.clone(memory_format=torch.contiguous_format)
        self._seen.add(address)
        return tensor.contiguous()


class _Writer(dcp.HuggingFaceStorageWriter):
    written: set[str]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = super().write_data(plan, planner)
        self.written = {result.storage_data.relative_path for result in results.wait()}
        return results
