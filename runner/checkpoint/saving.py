"""Saving the run in the background, and restoring it."""

import copy
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Unpack

import torch
from torch import nn

from runner.checkpoint.best_files import drop_unneeded, duplicate
from runner.checkpoint.changes import Base, ChangeWatch
from runner.checkpoint.files import write_checkpoint
from runner.checkpoint.host_copies import HostCopies
from runner.checkpoint.portable import Portable
from runner.checkpoint.ranks import RANKS, as_of_rank, differences
from runner.checkpoint.shards.folders import drop_unnamed
from runner.checkpoint.shards.lazy_tensor import is_large
from runner.checkpoint.spread import Spread
from runner.checkpoint.weights import size_empty_buffers
from runner.config.settings import CheckpointSettings
from runner.errors import ConfigError, Diverged
from runner.introspection.state.ownership import is_users
from runner.parallel.group import Group
from runner.protocols import Stateful
from runner.store.record import Findings
from runner.store.run_dir import FORMAT, RunDir
from runner.tensors.copies import ON_HOST, host_paths, load_on_device, snapshot
from runner.tensors.sharded import is_sharded, local, placed_like

ATTRIBUTES = "attributes"  # the name of the part that `checkpoint.attributes` adds


class Checkpoints:
    """Every rank calls the same methods. The leader writes everything but the other ranks' shards."""

    def __init__(
        self,
        run: RunDir,
        settings: CheckpointSettings,
        group: Group,
        model: nn.Module,
        parts: dict[str, Stateful],
        users: Collection[str] = (),
        base: Base | None = None,
    ) -> None:
        """`users` names the parts that are users' code. Each rank has its own, with tensors on either device."""
        self.users = users
        # Built-in tasks and policies count among `users` too, but their state never depends on the rank.
        self._users_own = [name for name in users if name == ATTRIBUTES or is_users(type(parts[name]))]
        parts = parts | {name: Portable(parts[name], name, group.device) for name in users if name != ATTRIBUTES}
        self.run, self.settings, self.group, self.model, self.parts = run, settings, group, model, parts
        self._sharded = any(map(is_sharded, model.parameters()))
        is_auto = settings.sharded == "auto" and self._sharded
        tensors = filter(torch.is_tensor, model.state_dict().values() if is_auto else ())
        self.in_shards = settings.sharded is True or (
            is_auto and is_large(sum(t.numel() * t.itemsize for t in tensors))
        )
        # Such as an attention mask, which holds -inf by design.
        self._never_finite = set(self._non_finite()) - dict(model.named_parameters()).keys()
        self.for_good: set[int] = set()  # steps that `checkpoint.keep_every` has kept, even if it has changed
        self.spread: Spread | None = None
        self.best_step: int | None = None  # of best.pt
        self.only_after: int | None = None  # In a rerun, the one step to save.
        self.watch = ChangeWatch(model, base) if base else None  # None: the files are whole, and need no base
        self._copies = HostCopies()
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []

    def restore(self, content: dict[str, Any]) -> None:
        self.for_good = set(content.get("for_good", ()))
        content = as_of_rank(content | {"state": content["state"] | {"model": {}}}, self.group, self._users_own)
        self.restore_weights(content)
        for name, part in self.parts.items():
            if name in content["state"] and name in self.users and name != ATTRIBUTES:
                load_on_device(part, name, content, self.group.device)
            elif name in content["state"]:
                part.load_state_dict(content["state"][name])

    def restore_weights(self, content: dict[str, Any]) -> None:
        weights = copy.copy(content["model"])  # The shards made here must not live as long as `content`.
        weights.update(content["state"].get("model", {}))  # this rank's extra state
        size_empty_buffers(self.model, weights)
        live = self.model.state_dict()
        for name, value in weights.items():
            if is_sharded(live.get(name)):
                weights[name] = placed_like(value, live[name])
        if "base" in content:
            weights.update({name: live[name] for name in content["base"]["fingerprint"]})
        try:
            self.model.load_state_dict(weights)
        except RuntimeError as error:
            raise ConfigError(f"The checkpoint does not fit the model. Has its code changed?\n{error}") from error

    def save(self, step: int, numbered: bool, best: bool, before: Callable[[], None]) -> None:
        """Save the run after `step` updates. `before` runs in the background ahead of the write."""
        if self.only_after is not None and not (step == self.only_after and numbered):
            return
        best = best and self.only_after is None
        broken = [name for names in self.group.gather(self._non_finite()) for name in names]
        if broken := [name for name in broken if name not in self._never_finite]:
            raise Diverged(
                f"{broken[0]} is not finite after step {step - 1}, so no checkpoint was written. "
                "Lower optimizer.lr, or set trainer.clip_grad_norm."
            )
        weights, states = self.model.state_dict(), {name: self.parts[name].state_dict() for name in self.users}
        extras = {name: value for name, value in weights.items() if name.endswith("_extra_state")}
        ranks = differences(states | {"model": extras}, self.group)
        if not (self.group.leader or self._sharded):
            return
        self.wait()  # One copy in memory at a time.
        if self.settings.keep_every and step % self.settings.keep_every == 0:
            self.for_good.add(step)
        content: dict[str, Any] = {"format": FORMAT, "for_good": sorted(self.for_good), "step": step}
        if self.watch:
            self.watch.look()
            content["base"] = asdict(self.watch.base)
        try:
            if any(ranks) or any(map(states.get, self._users_own)):
                content[RANKS] = ranks
            if not (states.get(ATTRIBUTES) or any(ATTRIBUTES in own for own in ranks)):
                states.pop(ATTRIBUTES, None)
            if self.group.device.type != "cpu":
                content[ON_HOST] = {name: host_paths(state) for name, state in states.items()}
            content["model"] = self._kept("model", weights)
            states = {name: part.state_dict() for name, part in self.parts.items() if name not in self.users} | states
            content["state"] = {k: self._kept(k, state) for k, state in states.items() if k != "edits" or state}
        finally:
            self._copies.finish()
        if self.in_shards:
            from runner.checkpoint.shards.writing import write_shards

            # Training waits for this, because writing in the background would take a copy of the rank's shards.
            content = write_shards(self.run.checkpoints, content, self.group if self._sharded else Group())

        beaten, self.best_step = self.best_step, step if best else self.best_step

        def write() -> None:
            before()
            with suppress(OSError):  # What a torn run.json is rebuilt from.
                content["record"] = self.run.record_file.read_text(encoding="utf-8")
            if best:  # Before the numbered checkpoint, which refers to it.
                if beaten is not None and beaten != step and self.run.best.exists():
                    duplicate(self.run.best, self.run.checkpoints / f"best_{beaten}.pt")
                write_checkpoint(self.run.best, content)
            if numbered:
                write_checkpoint(self.run.checkpoints / self.settings.file_name(step), content)
                files = self.run.checkpoint_files()
                spread = self.spread.kept([own for own, _ in files], step) if self.spread else ()
                for own, path in files[self.settings.keep :]:
                    if own not in content["for_good"] and own not in spread:
                        path.unlink()

        self._submit(write)

    def record(self, **changes: Unpack[Findings]) -> None:
        """Update run.json, after the writes that are under way."""
        best_step, for_good = self.best_step, set(self.for_good)

        def write() -> None:
            self.run.update(**changes)
            older = self.run.checkpoint_files()[self.settings.keep :] if self.spread else []
            drop_unneeded(self.run, best_step, without_best={own for own, _ in older} - for_good)
            drop_unnamed(self.run.checkpoints)

        self._submit(write)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()

    def wait(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def close(self) -> None:
        self._writer.shutdown()
        self._copies = HostCopies()

    def _kept(self, name: str, state: dict[str, Any]) -> dict[str, Any]:
        state = self.watch.changed(state) if self.watch and name in ("model", "ema") else state
        return state if self.in_shards else snapshot(state, name, self._copies if self.group.leader else None)

    def _submit(self, write: Callable[[], None]) -> None:
        if self.group.leader:
            self._writes.append(self._writer.submit(write))

    def _non_finite(self) -> list[str]:
        tensors = {
            name: local(value)
            for name, value in self.model.state_dict().items()
            if torch.is_tensor(value) and value.is_floating_point()
        }
        # A sum takes a fraction of the time of `isfinite`, but may also overflow.
        sums = torch.stack([t.sum().isfinite() for t in tensors.values()]).tolist() if tensors else []
        doubtful = [name for name, is_finite in zip(tensors, sums, strict=True) if not is_finite]
        return [name for name in doubtful if not tensors[name].isfinite().all()]
