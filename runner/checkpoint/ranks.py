"""Users' state is each rank's own. A checkpoint has the leader's, and beside it what differs on the other ranks."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from runner.checkpoint.attributes.encoding import digest
from runner.errors import listed
from runner.parallel.group import Group
from runner.tensors.copies import ON_HOST, host_paths, snapshot

log = logging.getLogger(__name__)
RANKS = "ranks"  # in a checkpoint: for each rank, the entries of each part that differ from the leader's
States = Mapping[str, Mapping[Any, Any]]  # a `state_dict` for each part


def differences(states: States, group: Group) -> list[dict[str, Any]]:
    """What the leader stores under `RANKS`. Every rank calls this. An entry that several have is sent once.

    `torch.save` writes one object once, so such an entry also takes room once.
    """
    if group.size == 1:
        return [{}]
    copies = {name: snapshot(state, name) for name, state in states.items()}
    digests = group.gather({name: {k: digest(v) for k, v in state.items()} for name, state in copies.items()})
    if all(own == digests[0] for own in digests):
        return [{} for _ in digests]
    known = {found for own in digests[: group.rank] for part in own.values() for found in part.values()}
    own = {digests[group.rank][name][key]: entry for name, state in copies.items() for key, entry in state.items()}
    on_host = {name: host_paths(state) for name, state in states.items()} if group.device.type != "cpu" else {}
    shares = group.collect(({found: entry for found, entry in own.items() if found not in known}, on_host))
    entries = {found: entry for share, _ in shares for found, entry in share.items()}

    def stored(name: str, part: dict[object, bytes], hosts: list[str] | None) -> dict[str, object]:
        other = {key: entries[found] for key, found in part.items() if found != digests[0][name].get(key)}
        return {"keys": list(part), "other": other, ON_HOST: hosts}

    return [
        {name: stored(name, part, hosts.get(name)) for name, part in own.items() if part != digests[0][name]}
        for own, (_, hosts) in zip(digests, shares, strict=False)
    ]


def as_of_rank(content: dict[str, Any], group: Group, users: Collection[str]) -> dict[str, Any]:
    """The checkpoint as this rank saved it. `users` are the parts to name if the number of ranks has changed."""
    ranks = content.get(RANKS) or [{}]
    differing = list(dict.fromkeys(name for own in ranks for name in own))
    if RANKS in content and len(ranks) != group.size:
        if differing:
            more = f"rank r gets the state of rank r % {len(ranks)}, so several have the same"
            fewer = f"each keeps its own, and that of rank {group.size} and above is dropped"
            log.warning(
                f"{listed(differing)}: the {len(ranks)} ranks that saved the run each had their own state. Of the "
                f"{group.size} now, {more if group.size > len(ranks) else fewer}."
            )
        elif same := [name for name in users if content["state"].get(name)]:
            log.info(f"{listed(same)}: all {group.size} ranks get the one state that the run has saved.")
    own = ranks[group.rank % len(ranks)]
    state = dict(content["state"])
    for name in own.keys() & state.keys():
        entries = {**state[name], **own[name]["other"]}
        state[name] = {key: entries[key] for key in own[name]["keys"]}
    on_host = {name: part[ON_HOST] for name, part in own.items() if part[ON_HOST] is not None}
    return content | {"state": state, ON_HOST: content.get(ON_HOST, {}) | on_host}
