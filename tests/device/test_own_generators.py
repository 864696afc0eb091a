from tests.support.runs import TINY, assert_same_run, callback


def test_a_dataset_with_its_own_generators_resumes_exactly(train, cli, device):
    here = "tests.support.generators"
    own = [f"data.train._target_={here}.Jittered", f"data.collate={{_target_:{here}.Collate}}"]
    base = [*TINY, *own, f"trainer.device={device}", "trainer.deterministic=true"]
    whole, run = train(base=base), train(callback("Trip", at=7), "loader.num_workers=2", base=base, code=143)
    cli("resume", run, "loader.num_workers=0")
    assert_same_run(run, whole)
