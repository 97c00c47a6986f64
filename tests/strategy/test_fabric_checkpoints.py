"""What `fabric.save` writes resumes in any layout, and exports to what plain Fabric reads."""

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import shardtrain
from shardtrain import FabricStrategy, ShardingError, full_state_dict
from shardtrain.checkpoint.reader import Reader
from shardtrain.cli.export import main as export_command
from shardtrain.tensor.sharded import Sharded
from tests.models import Stack, llama
from tests.ranks import on_cpu_ranks
from tests.strategy.fabric_loops import SPLIT, Critic, Data, ddp, launched, set_up, train
from tests.training import sgd

KEYS = ("body", "critic")


def two_models(fabric):
    """One optimizer spans both, and they have parameters of one name."""
    body, critic = Stack(), Critic()
    optimizer = sgd([*critic.parameters(), *body.parameters()])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    body, optimizer = fabric.setup(body, optimizer)
    state = {"body": body, "critic": fabric.setup(critic), "optimizer": optimizer}
    return state | {"schedule": schedule, "step": 0}


def trained_until(end, strategy, source=None, target=None):
    """All ranks read the same batches, so that the number of data ranks changes nothing."""
    with launched(strategy) as fabric:
        torch.manual_seed(5 if source else 0)
        state = two_models(fabric)
        if source:
            assert fabric.load(source, state) == {"note": "kept"}
        both, data = nn.Sequential(state["body"], state["critic"]), Data(0, fabric.device)
        for step in range(state["step"], end):
            train(fabric, both, state["optimizer"], data, [step])
            state["schedule"].step()
        if target:
            fabric.save(target, state | {"step": end, "note": "kept"})
            train(fabric, both, state["optimizer"], data, [9])  # which must not reach the save
        return [full_state_dict(state[key]) for key in KEYS]


def resumes_anywhere(folder):
    expected = trained_until(4, ddp())
    trained_until(2, FabricStrategy(SPLIT, async_save=True), target=folder / "split")
    trained_until(2, ddp(), target=folder / "ddp.pt")
    with launched() as fabric:
        if fabric.is_global_zero:
            assert export_command([str(folder / "split"), str(folder / "exported.pt")]) == 0
    for source, strategy in [
        ("split", None),
        ("split", {"mesh": {"replicate": 2}}),
        ("ddp.pt", SPLIT),
        ("exported.pt", ddp()),
    ]:
        found = trained_until(4, strategy, folder / source)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_loop_resumes_in_another_layout_and_to_and_from_ddp(ranks, tmp_path):
    ranks(2, resumes_anywhere, tmp_path)
    with Reader(tmp_path / "split") as reader:
        assert reader.header["version"] == 1


def loads_in_parts(folder):
    trained_until(2, None, target=folder / "both")
    with launched(SPLIT) as fabric:
        everything = fabric.load(folder / "both")
        assert everything.keys() == {*KEYS, "optimizer", "schedule", "step", "note"}
        assert type(everything["critic"]["head.weight"]) is torch.Tensor
        state = two_models(fabric)
        rest = fabric.load(folder / "both", {key: state[key] for key in KEYS})
        momenta = [one["momentum_buffer"] for one in rest["optimizer"]["state"].values()]
        assert all(isinstance(one, Sharded) for one in momenta), "a rank has read a whole tensor"
        state["optimizer"].load_state_dict(rest["optimizer"])
        with pytest.raises(KeyError, match=r"no entry 'other', only .*'body'"):
            fabric.load(folder / "both", {"other": 1})
        with pytest.raises(ShardingError, match="does not fit the model"):
            fabric.load(folder / "both", {"critic": fabric.setup(Stack())})
        with pytest.raises(ShardingError, match="has 2 entries that could be"):
            fabric.load_raw(folder / "both", state["body"])
        with pytest.raises(ShardingError, match=r"'a.b' would be confused"):
            fabric.save(folder / "dotted", {"a": state["body"], "a.b": state["critic"]})

        heads = {"model": lambda name, value: name.startswith("head")}
        fabric.save(folder / "head", {"model": state["body"]}, filter=heads)
        fresh = fabric.setup(Stack())
        before, saved = full_state_dict(fresh), full_state_dict(state["body"])
        with pytest.raises(ShardingError, match=r"first.weight"):
            fabric.load(folder / "head", {"model": fresh})
        fabric.load(folder / "head", {"model": fresh, "step": 0}, strict=False)
        expected = before | {name: saved[name] for name in ("head.weight", "head.bias")}
        torch.testing.assert_close(full_state_dict(fresh), expected, rtol=0, atol=0)
        torch.testing.assert_close(everything["body"], saved, rtol=0, atol=0)
    return everything["body"], everything["critic"]


def test_parts_of_a_checkpoint_load_and_several_models_export_under_their_keys(ranks, tmp_path):
    models = ranks(2, loads_in_parts, tmp_path)[0]
    shardtrain.export(tmp_path / "both", tmp_path / "both.safetensors")
    plain = nn.ModuleDict({"body": Stack(), "critic": Critic()})
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "both.safetensors"))
    torch.testing.assert_close([plain[key].state_dict() for key in KEYS], list(models))


def saves_one_model(folder):
    with launched() as fabric:
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer, Data(fabric.global_rank, fabric.device))
        fabric.save(folder / "objects", {"model": model, "optimizer": optimizer})
        fabric.save(folder / "dicts", {"m": model.state_dict(), "o": optimizer.state_dict()})
        other, its_optimizer = set_up(fabric)
        fabric.load_raw(folder / "dicts", other)
        fabric.load_raw(folder / "objects", its_optimizer)
        for pair in (model, optimizer), (other, its_optimizer):
            train(fabric, *pair, Data(0, fabric.device))
        torch.testing.assert_close(full_state_dict(other), full_state_dict(model), rtol=0, atol=0)
        fabric.load_raw(folder / "objects", model)
        student, teacher = fabric.setup(llama()), fabric.setup(llama(num_hidden_layers=1))
        fabric.save(folder / "llamas", {"teacher": teacher, "student": student})
        return full_state_dict(model), full_state_dict(student)


def test_one_model_exports_under_its_own_names(ranks, tmp_path):
    stack, student = ranks(2, saves_one_model, tmp_path)[0]
    for name in ("objects", "dicts"):
        shardtrain.export(tmp_path / name, file := tmp_path / f"{name}.safetensors")
        torch.testing.assert_close(safetensors.torch.load_file(file), dict(stack), rtol=0, atol=0)
    with pytest.raises(ShardingError, match=r"--module .*teacher, student"):
        shardtrain.export(tmp_path / "llamas", tmp_path / "hf")
    shardtrain.export(tmp_path / "llamas", tmp_path / "hf", module="student")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(loaded.state_dict(), student, rtol=0, atol=0)


def fine_tuning(fabric, pretrained):
    body, critic = Stack().requires_grad_(False), Critic()
    state = {"body": fabric.setup(body), "critic": fabric.setup(critic)}
    if pretrained:
        fabric.load_raw(pretrained, state["body"])
    return state


def saves_only_what_trains(folder):
    with launched(FabricStrategy(save_trainable_only=True)) as fabric:
        state = fine_tuning(fabric, folder / "base.pt")
        optimizer = fabric.setup_optimizers(sgd(state["critic"].parameters()))
        train(fabric, nn.Sequential(*state.values()), optimizer, Data(0, fabric.device))
        fabric.save(folder / "tuned", state)
        assert not fabric.load(folder / "tuned")["body"]
        fabric.load(folder / "tuned", resumed := fine_tuning(fabric, folder / "base.pt"))
        for key in KEYS:
            torch.testing.assert_close(full_state_dict(resumed[key]), full_state_dict(state[key]))
        with pytest.raises(ShardingError, match="other frozen ones"):
            fabric.load(folder / "tuned", fine_tuning(fabric, None))
        return full_state_dict(resumed["body"])


def test_frozen_pretrained_weights_are_left_out_and_checked(ranks, tmp_path):
    torch.save(base := Stack().state_dict(), tmp_path / "base.pt")
    torch.testing.assert_close(ranks(2, saves_only_what_trains, tmp_path)[0], base)


def fails_in_the_background(folder):
    with launched(FabricStrategy(async_save=True)) as fabric:
        model, _ = set_up(fabric)
        with pytest.raises(ShardingError, match=r"Saving .* failed"):
            fabric.launch(lambda fabric: fabric.save(folder / "file" / "below", {"model": model}))


@on_cpu_ranks
def test_a_save_that_fails_in_the_background_fails_the_launched_function(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks(2, fails_in_the_background, tmp_path)
