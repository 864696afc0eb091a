"""`overlap`."""

from runner.assembly.data.facts import is_live, is_stream
from runner.assembly.data.leaks import held_out_sets
from runner.assembly.experiment import Experiment
from runner.audit.check.verdict import Verdict
from runner.data.origins import sample_name
from runner.data.overlap import Unreadable, find_overlaps
from runner.data.text.packing import unpacked
from runner.loader.no_data import NoData
from runner.protocols import Dataset

_SECONDS = 4  # to read the training set, and again to read the others
_OF_A_STREAM = 2000


def overlap(experiment: Experiment) -> Verdict:
    if isinstance(experiment.train, NoData) or is_live(experiment.train):
        return Verdict(None, "The run has no fixed training set.")
    if not (held := {key: _indexable(data, experiment) for key, data in held_out_sets(experiment)}):
        return Verdict(None, "The run has no validation or test set.")
    train = _indexable(experiment.train, experiment)
    try:
        found = find_overlaps(train, held, _SECONDS)
    except Unreadable as error:
        return Verdict(None, f"The samples hold a {error}, which cannot be compared.")
    sets, lines, leaks = {"data.train": experiment.train, **dict(held_out_sets(experiment))}, [], []
    for key, each in found.items():
        ours, theirs = _extent(each.read, sets[key]), _extent(each.read_of_training, experiment.train)
        line = f"{len(each.pairs) or 'None'} of {ours} samples of {key} are among {theirs} samples of data.train."
        if each.is_leak:
            index, original = each.pairs[0]
            example = f"Its sample {sample_name(held[key], index)} is training sample {sample_name(train, original)}."
            leaks.append(f"{line} {example}")
        lines.append(line + " The training samples repeat each other as often." * bool(each.pairs))
    if leaks:
        return Verdict(False, " ".join([*leaks, "That flatters the scores. Remove copies before you split the data."]))
    return Verdict(True, " ".join(lines))


def _indexable(dataset: Dataset, experiment: Experiment) -> Dataset:
    return dataset.first(_OF_A_STREAM, experiment.settings.seed) if is_stream(dataset) else unpacked(dataset)


def _extent(read: int, dataset: Dataset) -> str:
    size = dataset.length if is_stream(dataset) else len(unpacked(dataset))
    return f"the {read:,}" if read == size else f"the first {read:,}" if is_stream(dataset) else f"{read:,} chosen"
