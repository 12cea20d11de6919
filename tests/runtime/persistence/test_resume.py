"""Resuming: at the same size as if nothing had happened, and at any other from the same state."""

from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import ckptsvc
import runtime
from tests.runtime.persistence.common import Stateful, assert_identical, engine_of, state_of
from tests.runtime.ranks import Logged
from tests.runtime.reference import EdgeCases, Stack, seeded, settings, start, tokens_for, train
from tests.support.cases import assert_export_is

MODES = [(0, None), (1, None), (1, "cpu"), (2, None), (2, "nvme"), (3, None), (3, "cpu"), (3, "nvme")]


def stop_and_go_on(folder, stage, precision, device, async_save):
    build = partial(engine_of, stage, precision, device, folder, Stateful, gradient_accumulation_steps=2)
    engine = build()
    train(engine, 3)
    at_save = state_of(engine)
    engine.save_checkpoint(folder / "run", async_save=async_save)
    train(engine, 3, first=3)
    engine.wait()

    resumed = build(seed=1)
    assert resumed.load_checkpoint(folder / "run") == (str(folder / "run" / "global_step3"), {})
    assert_identical(state_of(resumed), at_save)
    train(resumed, 3, first=3)
    assert_identical(state_of(resumed), state_of(engine))
    progress = [
        (e.global_steps, e.global_samples, e.micro_steps, e.get_lr(), e.optimizer.loss_scale) for e in (engine, resumed)
    ]
    assert progress[0] == progress[1]
    return {name: value.numpy() for name, value in at_save.items()}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("stage", "device"), MODES)
def test_resuming_is_bit_identical_and_ckptsvc_reads_the_live_state(stage, device, precision, ranks, tmp_path, out):
    size = {"fp32": 3, "bf16": 2, "fp16": 2 if device else 1}[precision]
    live = ranks(size).run(stop_and_go_on, tmp_path, stage, precision, device, async_save=precision == "bf16")[0]
    report = ckptsvc.convert(tmp_path / "run", out, optimizer=True, fsync=False)
    assert_export_is(out, {name: torch.from_numpy(value) for name, value in live.items()})
    assert (report.step, report.unchecked_bytes, report.warnings) == (3, 0, [])


def train_on_six_batches(engine, steps):
    """The same global batch at any world size."""
    each = engine.gradient_accumulation_steps()
    for step in steps:
        for micro in range(each):
            engine.backward(engine(tokens_for(step, 0, dist.get_rank() * each + micro)))
            engine.step()


def save_then_go_on(folder, stage, device):
    engine = engine_of(stage, "fp32", device, folder, gradient_accumulation_steps=6 // dist.get_world_size())
    train_on_six_batches(engine, range(2))
    engine.save_checkpoint(folder / "run")
    at_save = state_of(engine)
    train_on_six_batches(engine, range(2, 4))
    if dist.get_rank() == 0:
        torch.save(at_save, folder / "at_save")
    torch.save(state_of(engine), folder / f"later{dist.get_rank()}")


def load_then_go_on(folder, stage, device):
    engine = engine_of(stage, "fp32", device, folder, seed=1, gradient_accumulation_steps=6 // dist.get_world_size())
    with Logged() as log:
        engine.load_checkpoint(folder / "run")
    assert "batch size" not in log.text
    assert_identical(state_of(engine), torch.load(folder / "at_save"))
    train_on_six_batches(engine, range(2, 4))
    assert_close(state_of(engine), torch.load(folder / "later0"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ((2, 3, None), (3, 3, None)),
        ((3, 2, None), (1, 3, "nvme")),
        ((1, 0, None), (3, 2, "cpu")),
        ((3, 3, "nvme"), (2, 0, None)),
        ((2, 1, "cpu"), (2, 3, None)),
        ((3, 0, None), (2, 1, None)),
    ],
)
def test_any_world_size_stage_and_offload(saved, loaded, ranks, tmp_path):
    ranks(saved[0]).run(save_then_go_on, tmp_path, *saved[1:])
    ranks(loaded[0]).run(load_then_go_on, tmp_path, *loaded[1:])


def other_optimizer(folder, stage, name, options):
    def build(seed):
        torch.manual_seed(seed)
        model = Stack()
        optimizer = getattr(torch.optim, name)(
            [p for p in model.parameters() if name != "Muon" or p.dim() == 2], **options
        )
        config = {key: value for key, value in settings(stage).items() if key != "optimizer"}
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 3], 0.5)
        return start(model, config, optimizer=optimizer, lr_scheduler=scheduler)

    engine, resumed = build(0), build(1)
    train(engine, 2)
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    for each in (engine, resumed):
        train(each, 3, first=2)
    assert_identical(state_of(resumed, ()), state_of(engine, ()))
    assert resumed.lr_scheduler.state_dict() == engine.lr_scheduler.state_dict()
    assert type(resumed.lr_scheduler.milestones) is type(engine.lr_scheduler.milestones)


@pytest.mark.parametrize(
    ("stage", "name", "options"),
    [
        (2, "SGD", {"lr": 0.1, "momentum": 0.9}),
        (2, "SGD", {"lr": 0.1}),
        (3, "NAdam", {}),
        (1, "Adagrad", {"initial_accumulator_value": 0.1}),
        (3, "ASGD", {}),
        (2, "Adam", {"amsgrad": True}),
        (0, "Adafactor", {}),
        (0, "Muon", {}),
    ],
)
def test_other_optimizers_and_torchs_schedulers(stage, name, options, ranks, tmp_path):
    ranks(2).run(other_optimizer, tmp_path, stage, name, options)


def roll_back(folder):
    engine = engine_of(3, "bf16")
    engine.save_checkpoint(folder)
    train(engine, 2)
    expected = state_of(engine)
    engine.backward(engine(tokens_for(9)))
    engine.load_checkpoint(folder)
    train(engine, 2)
    assert_identical(state_of(engine), expected)


def test_rolling_a_live_engine_back_to_before_its_first_step(ranks, tmp_path):
    ranks(2).run(roll_back, tmp_path)


def thawed_later(folder):
    engine, resumed = engine_of(2, "bf16"), engine_of(2, "bf16", seed=1)
    engine.module.frozen.requires_grad_(True)
    train(engine, 2)
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder)
    resumed.module.frozen.requires_grad_(True)
    for each in (engine, resumed):
        train(each, 2, first=2)
    assert_identical(state_of(resumed), state_of(engine))


def test_a_parameter_that_the_script_unfreezes_after_loading_keeps_its_state(ranks, tmp_path):
    ranks(2).run(thawed_later, tmp_path)


def epochs(folder, drop_last):
    def build():
        config = settings(1, dataloader_drop_last=drop_last)
        return runtime.initialize(model=seeded(Stack), config=config, training_data=list(range(14)))[::2]

    def take(batches, count):
        return [(next(batches).tolist(), torch.rand(()).item()) for _ in range(count)]

    engine, loader = build()
    first = take(iter(loader), len(loader))
    engine.save_checkpoint(folder, "between")
    batches = iter(loader)
    second = take(batches, 1)
    engine.save_checkpoint(folder, "within")
    second += take(batches, len(loader) - 1)
    assert [batch for batch, _ in first] != [batch for batch, _ in second]
    for tag, done in (("between", 0), ("within", 1)):
        engine, loader = build()
        engine.load_checkpoint(folder, tag)
        assert take(islice(loader, done, None), len(loader) - done) == second[done:]


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_loader_resumes_in_its_epoch_and_leaves_the_random_state_alone(drop_last, ranks, tmp_path):
    ranks(2).run(epochs, tmp_path, drop_last)


def schedulers(folder):
    def build(kind, argument):
        return start(seeded(Stack), settings(1), lr_scheduler=lambda optimizer: kind(optimizer, argument))

    engine, resumed = (build(torch.optim.lr_scheduler.StepLR, 1) for _ in range(2))
    train(engine, 2)
    engine.save_checkpoint(folder)
    resumed.load_checkpoint(folder, load_optimizer_states=False)
    assert resumed.get_lr() == engine.get_lr() == [pytest.approx(1e-4)]
    with pytest.raises(runtime.CheckpointError, match="another kind of scheduler"):
        build(torch.optim.lr_scheduler.CosineAnnealingLR, 9).load_checkpoint(folder)


def test_a_scheduler_brings_its_rate_and_must_be_of_the_same_kind(ranks, tmp_path):
    ranks(1).run(schedulers, tmp_path)


class Halves:
    """An mpu in which each of two ranks holds a model of its own."""

    def __init__(self):
        self._alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]

    def get_data_parallel_group(self):
        return self._alone

    def get_model_parallel_group(self):
        return dist.group.WORLD


def model_parallel(folder):
    mpu = Halves()
    engines = []
    for seed in range(2):
        torch.manual_seed(10 * seed + dist.get_rank())
        engines.append(start(Stack(8 + dist.get_rank()), settings(2), mpu=mpu))
    train(engines[0], 2)
    engines[0].save_checkpoint(folder)
    engines[1].load_checkpoint(folder)
    assert_identical(state_of(engines[1]), state_of(engines[0]))
    with pytest.raises(runtime.CheckpointError, match="2 model-parallel ranks"):
        start(seeded(Stack, 8), settings(2)).load_checkpoint(folder)


def test_each_model_parallel_rank_resumes_its_own_part(ranks, tmp_path):
    ranks(2).run(model_parallel, tmp_path)
    with pytest.raises(ckptsvc.Unsupported, match="tp_rules"):
        ckptsvc.open(tmp_path)


def split_by_an_mpu(folder):
    """`rows` is split over the ranks, `scale` is replicated, and each rank has one layer of its own."""
    torch.manual_seed(rank := dist.get_rank())
    model = torch.nn.ParameterDict(
        {"rows": torch.randn(2 + rank, 3), "scale": torch.ones(3), f"own{rank}": torch.randn(2)}
    )
    model.forward = lambda: sum(parameter.square().sum() for parameter in model.values())
    engine = start(model, settings(2), mpu=Halves())
    engine.backward(model.forward())
    engine.step()
    engine.save_checkpoint(folder / "run")
    moments = {name: runtime.utils.safe_get_full_optimizer_state(p, "exp_avg") for name, p in model.items()}
    torch.save(({name: p.detach().clone() for name, p in model.items()}, moments), folder / f"{rank}.pt")


def test_ckptsvc_joins_the_parts_of_an_mpu_by_the_users_rules(ranks, tmp_path):
    ranks(2).run(split_by_an_mpu, tmp_path)
    (rules := tmp_path / "rules.json").write_text('{"rows": 0, "scale": "replicated"}')
    checkpoint = ckptsvc.open(tmp_path / "run", tp_rules=rules)
    held = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for state, first, second in zip(("weight", "exp_avg"), *held, strict=True):
        expected = first | second | {"rows": torch.cat([first["rows"], second["rows"]])}
        assert {name: checkpoint.read(name, state).tolist() for name in checkpoint} == {
            name: tensor.tolist() for name, tensor in expected.items()
        }
    assert [group.parameter_count for group in checkpoint.summary().groups] == [4]
    assert ckptsvc.verify(checkpoint).verdict == "intact"
    assert sorted(ckptsvc.open(tmp_path / "run", key="mp_rank_1")) == ["own1", "rows", "scale"]


def bytes_for_loading(folder, save):
    from tests.support.processes import bytes_read

    engine = start(seeded(Stack, 512, 4), settings(2, zero={"sub_group_size": 10**6, "reduce_bucket_size": 10**6}))
    if save:
        train(engine, 1)
        return engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)  # which imports what it needs
    before = bytes_read()
    engine.load_checkpoint(folder)
    return bytes_read() - before


def test_each_rank_reads_only_its_share(ranks, tmp_path):
    ranks(2).run(bytes_for_loading, tmp_path, save=True)
    size = sum(path.stat().st_size for path in tmp_path.glob("*/*.safetensors"))
    assert all(
        size / 3 * 0.99 < count < size / 3 * 1.15 for count in ranks(3).run(bytes_for_loading, tmp_path, save=False)
    )


def only_parts(folder):
    engine = engine_of(2, "bf16")
    train(engine, 2)
    engine.save_checkpoint(folder, client_state={"epoch": 4})
    weights = state_of(engine, ())
    for option, steps in (({"load_module_only": True}, 0), ({"load_optimizer_states": False}, 2)):
        fresh = engine_of(3, "bf16", seed=1)
        assert fresh.load_checkpoint(folder, **option)[1] == {"epoch": 4}
        assert_identical(state_of(fresh, ()), weights)
        assert (fresh.global_steps, fresh.lr_scheduler.last_batch_iteration) == (steps, steps - 1)
        with pytest.raises(runtime.PhaseError):
            state_of(fresh)
    without_optimizer = start(EdgeCases(), {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
    without_optimizer.load_checkpoint(folder)
    assert_identical(state_of(without_optimizer, ()), weights)


def test_loading_only_the_weights(ranks, tmp_path):
    ranks(2).run(only_parts, tmp_path)


def misfits(folder):
    engine = start(seeded(Stack), settings(3))
    train(engine, 1)
    engine.save_checkpoint(folder)

    def refused(model, message, config=None, **options):
        other = start(model, config or settings(2))
        before = state_of(other, ())
        with pytest.raises(runtime.CheckpointError, match=message):
            other.load_checkpoint(folder, **options)
        assert_identical(state_of(other, ()), before)

    refused(Stack(depth=4), r"Missing from the checkpoint: layers\.3\.weight, layers\.3\.bias")
    refused(Stack(depth=2), r"Not in the model: layers\.2\.weight")
    refused(Stack(width=8), r"layers\.0\.bias \(\(16,\) saved, \(8,\) in the model\)", load_module_strict=False)
    tied = Stack()
    tied.layers[1].weight = tied.layers[0].weight
    refused(tied, "saved apart")
    refused(
        Stack(), "exp_avg.*SGD keeps", settings(2, optimizer={"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}})
    )
    refused(Stack(), "does not hold the tag 'other'.*global_step1", tag="other")

    deeper = start(Stack(depth=4), settings(2))
    with Logged() as log:
        deeper.load_checkpoint(folder, load_module_strict=False)
        assert deeper.load_checkpoint(folder / "nothing yet") == (None, None)
    assert_identical(state_of(deeper)["layers.2.bias::exp_avg"], state_of(engine)["layers.2.bias::exp_avg"])
    return log.text


def test_what_does_not_fit_is_named_on_every_rank_and_changes_nothing(ranks, tmp_path):
    log = ranks(2).run(misfits, tmp_path)[0]
    assert "layers.3.weight" in log
    assert "nothing was loaded" in log


def batch_warning(folder, **batch):
    engine = start(seeded(Stack), settings(1, **batch))
    with Logged() as log:
        if engine.load_checkpoint(folder)[0] is None:
            engine.save_checkpoint(folder)
    return log.text


def test_a_changed_batch_size_gets_the_accumulation_that_would_keep_it(ranks, tmp_path):
    ranks(2).run(batch_warning, tmp_path, accumulation=2)
    assert (
        "was 8 and is now 4. To keep it, set gradient_accumulation_steps=4."
        in ranks(1).run(batch_warning, tmp_path, accumulation=2)[0]
    )
    assert (
        "For 9, the nearest on 3 ranks, set gradient_accumulation_steps=3 with"
        in ranks(3).run(batch_warning, tmp_path)[0]
    )
    assert (
        "steps=2 with train_micro_batch_size_per_gpu=2"
        in ranks(2).run(batch_warning, tmp_path, train_micro_batch_size_per_gpu=3)[0]
    )
