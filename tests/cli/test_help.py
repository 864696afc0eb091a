import pytest


@pytest.mark.parametrize("typed", ["trainer.accumulate", "+trainer.accumulate=4"])
def test_a_key_is_explained_with_its_default(cli, typed):
    shown = cli("help", typed).out
    assert shown.startswith("trainer.accumulate\n") and "Default: 1" in shown


def test_a_key_of_several_options_has_the_default_of_each(cli):
    entries = cli("help", "optimizer.lr").out.split("\n\n")
    assert "Default: 0.001" in next(entry for entry in entries if "optimizer=adamw" in entry)
    assert "Default: 0.1" in next(entry for entry in entries if "optimizer=sgd" in entry)


@pytest.mark.parametrize(
    ("words", "listed"),
    [
        ("optimizer", "optimizer=rmsprop"),
        ("optimizer=sgd", "optimizer.momentum"),
        ("checkpoint", "checkpoint.keep"),
        ("dropout", "model.dropout"),
        ("trainer.acumulate", "trainer.accumulate"),
        ("batch size", "loader.batch_size"),
        ("gradient accumulation", "trainer.accumulate"),
    ],
)
def test_a_group_an_option_a_section_or_a_word_lists_its_keys(cli, words, listed):
    assert listed in cli("help", *words.split()).out


def test_a_word_that_nothing_mentions_is_refused(cli):
    assert "runner --cfg job" in cli("help", "xylophone", code=2).err
