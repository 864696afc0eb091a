import pytest
import schedulefree
import torch
from torch.nn import functional as F

from tests.support.gan import by_hand
from tests.support.parts import Net, blobs
from tests.support.plain import PLAIN
from tests.support.runs import HOOKS, TINY, assert_close, assert_same_run, callback, record, rows, weights

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
GAN = "tests.support.gan"
ADVERSARIAL = [
    f"model._target_={GAN}.Gan",
    "data.val=null",
    "loader.shuffle=false",
    "lr_policy=linear",
    f"updates.critic={{params:critic,task:{{_target_:{GAN}.critic_loss}},optimizer:{{_target_:torch.optim.Adam,lr:0.004}}}}",
    f"updates.generator={{params:generator,task:{{_target_:{GAN}.generator_loss}}}}",
]
BATCHES = list(zip(*(tensor.split(12) for tensor in blobs(50)), strict=True))
LATE = ["freezer=dynamic", "+freezer.rules={a:{regex:generator},b:{regex:generator,frozen:false,step:4}}"]
FREE = ["~optimizer", "+optimizer={_target_:schedulefree.AdamWScheduleFree,lr:0.05}"]


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ([], {}),
        (["updates.generator.every=3"], {"every": 3}),
        (["trainer.clip_grad_norm=0.1", "trainer.accumulate=3"], {"clip": 0.1}),
        (LATE, {"generator_from": 4}),
    ],
)
def test_a_gan_gives_the_weights_of_a_loop_with_two_optimizers(train, extra, options):
    assert_close(weights(train(*ADVERSARIAL, *extra)), by_hand(BATCHES, 15, **options))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_gan_is_the_same_on_two_ranks(spawn, parallel):
    config = [*ADVERSARIAL, *LATE, "updates.generator.every=2", "trainer.clip_grad_norm=0.1", "trainer.accumulate=2"]
    spawn(*TINY, *config, "launcher.nproc=2", f"trainer.parallel={parallel}", "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), by_hand(BATCHES, 15, every=2, clip=0.1, generator_from=4))


@pytest.mark.parametrize("extra", [["trainer.precision=fp16", "ema.decay=0.9"], ["launcher.nproc=3"]])
def test_a_gan_resumes_bit_for_bit(spawn, extra):
    config = [*TINY, *ADVERSARIAL, "+model.rough=true", "updates.generator.every=2", "log.period=2", *extra]
    spawn(*config, callback("Trip", at=6), "hydra.run.dir=run").wait(143)
    spawn("resume", "run").wait(0)
    spawn(*config, "hydra.run.dir=whole").wait(0)
    assert_same_run("run", "whole")


def test_each_update_logs_under_its_name(train):
    first = rows(train(*ADVERSARIAL), "loss")[0]
    assert first["critic/loss"] == pytest.approx(first["critic/real"] + first["critic/fake"])
    assert first["loss"] == pytest.approx(first["critic/loss"] + first["generator/loss"])


def test_the_guard_leaves_out_all_updates_of_a_bad_batch(train):
    spoilt = [f"data.train._target_={HOOKS}.Spoilt", "+data.train.value=nan"]
    assert "at step 2" in record(train(*ADVERSARIAL, *spoilt, code=1))["error"]
    run = train(*ADVERSARIAL, *spoilt, "guard.nonfinite=skip")
    assert [row["iter"] for row in rows(run, "samples")] == [2, 7, 12]


def loop(optimizers_for, steps=15):
    torch.manual_seed(0)
    model = Net()
    optimizers = optimizers_for(model)
    for step in range(steps):
        model.zero_grad()
        F.cross_entropy(model(BATCHES[step % 5][0]), BATCHES[step % 5][1]).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model, optimizers


def with_muon(model):
    hidden = model.backbone[1].weight
    rest = [parameter for parameter in model.parameters() if parameter is not hidden]
    return [
        torch.optim.Muon([hidden], lr=0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95), weight_decay=0.01, fused=True),
    ]


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(train, cli):
    run = train(*PLAIN, "optimizer=muon", "optimizer.lr=0.01", callback("Trip", at=7), code=143)
    assert "updates" in cli("resume", run, "updates.muon=null", code=2).err
    assert "updates" in cli("resume", run, "optimizer=adamw", code=2).err
    cli("resume", run)
    assert_close(weights(run), loop(with_muon)[0].state_dict())


def test_muon_trains_under_fsdp(spawn):
    config = [*TINY, *PLAIN, "optimizer=muon", "optimizer.lr=0.01", "launcher.nproc=2", "trainer.parallel=fsdp"]
    spawn(*config, "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), loop(with_muon)[0].state_dict(), 2e-3)  # Muon works in bf16.


def test_rates_by_layer_and_a_policy_of_its_own_apply_to_an_update(train):
    own = (
        "{_target_:runner.optim.lr_policy.Step,step_size:100,warmup_steps:100,warmup_method:constant,warmup_factor:0.5}"
    )
    config = ["updates.a.params=backbone", f"updates.b={{params:head,lr_policy:{own}}}", "lr_multiplier=backbone"]
    options = {"momentum": 0.9, "weight_decay": 1e-4}

    def optimizers(model):
        return [
            torch.optim.SGD(part.parameters(), lr, **options)
            for part, lr in ((model.backbone, 0.01), (model.head, 0.05))
        ]

    assert_close(weights(train(*PLAIN, *config)), loop(optimizers)[0].state_dict())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (["updates.a.params=head"], "in no update, such as backbone.1.weight"),
        (["updates.a.params=head", "updates.b.params=."], "would both update head.weight"),
        (["updates.a.params=haed"], 'updates.a.params: "haed" matches no parameter'),
        (["updates.a={params:.,evry:2}"], '"every"'),
        (["updates.a={params:.,optimizer:{_target_:torch.optim.LBFGS}}"], "several optimizers"),
        ([*FREE, "ema.decay=0.9"], "already keeps an average"),
    ],
)
def test_what_cannot_work_is_refused(train, config, words):
    assert not train(*config, code=2).exists() and words in train.result.err


def test_a_validation_without_a_task_for_it_says_so(train):
    train(*ADVERSARIAL[:1], *ADVERSARIAL[2:], code=1)
    assert "data.val=null" in train.result.err


def test_an_optimizer_with_modes_is_scored_and_saved_in_eval_mode(train, cli):
    def optimizers(model):
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
        optimizer.train()
        return [optimizer]

    def scored(steps):
        model, (optimizer,) = loop(optimizers, steps)
        optimizer.eval()
        return model.state_dict(), F.cross_entropy(model(blobs(21, 1)[0]), blobs(21, 1)[1]).item()

    run = train(*PLAIN, *FREE, callback("Trip", at=7), code=143)
    assert cli("eval", run).json()["val/loss"] == pytest.approx(scored(7)[1], abs=1e-5)
    cli("resume", run)
    assert_close(weights(run), scored(15)[0])
    assert record(run)["metrics"]["val/loss"] == pytest.approx(scored(15)[1], abs=1e-5)
    assert_close(weights(run), weights(train(*PLAIN, *FREE, "trainer.val_every_steps=1")), 0)


def test_an_optimizer_with_modes_works_under_fsdp(spawn, train):
    spawn(*TINY, *FREE, "launcher.nproc=2", "trainer.parallel=fsdp", "hydra.run.dir=run").wait(0)
    assert_close(weights("run"), weights(train(*FREE)))


def test_plan_shows_each_update_with_its_rates(cli):
    critic, generator = cli("plan", "--json", *TINY, *ADVERSARIAL).json()["updates"]
    assert (critic["name"], critic["params"], critic["own_pass"]) == ("critic", 16 * 8 + 8 + 9, True)
    assert critic["lr"] == pytest.approx([0.004 * (1 - step / 15) for step in range(15)]) and generator["lr"][0] == 0.1
    assert "Learning rate of generator" in cli("plan", *TINY, *ADVERSARIAL).out
