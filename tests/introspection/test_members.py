import pytest
from torch import nn

from runner.introspection.members import idle_members


def warnings_for(kind, **members):
    component = type("Mine", (nn.Module if kind == "model" else object,), members | {"__module__": "mine"})()
    return list(idle_members({"key": (kind, component)}))


def method(self, *arguments):
    pass


@pytest.mark.parametrize(
    ("kind", "name", "advice"),
    [
        ("callback", "after_steps", '"after_step"'),
        ("callback", "on_train_epoch_end", "at_start, before_update, after_step"),
        ("task", "after_step", "Move it to a callback"),
        ("task", "metric_mode", '"metric_modes"'),
        ("task", "collate_fn", '"collate"'),
        ("policy", "observes", '"observe"'),
        ("logger", "scalar", '"scalars"'),
        ("data set", "fact", '"facts"'),
        ("model", "configure_optimizers", "config"),
        ("model", "training_step", "task"),
    ],
)
def test_a_member_that_would_be_passed_over_is_named(kind, name, advice):
    (warning,) = warnings_for(kind, **{name: method})
    assert f"Mine.{name}" in warning and advice in warning


def test_members_that_the_class_uses_itself_or_that_are_its_own_pass():
    assert warnings_for("task", evaluate=method, helper=method, __call__=lambda self: self.evaluate()) == []
    assert warnings_for("callback", after_step=method, after_steps=method) == []


def test_an_object_may_be_both_task_and_callback():
    both = type("Mine", (), {"after_step": method, "evaluator": method, "__module__": "mine"})()
    assert list(idle_members({"task": ("task", both), "callbacks.a": ("callback", both)})) == []


def test_the_warning_reaches_the_log(train, tmp_path):
    (tmp_path / "nearly.py").write_text("class A:\n def at_end(self, run): pass\n def after_steps(self, run): pass\n")
    run = train("callbacks.a={_target_:nearly.A}")
    assert 'A.after_steps is never used. Did you mean "after_step"?' in (run / "train.log").read_text()
