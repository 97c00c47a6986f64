"""A tiny Llama in each format, loaded and adapted as the libraries' own manuals do it."""

from contextlib import nullcontext
from functools import partial

import torch
import transformers as hf
from torch.nn.parallel import DistributedDataParallel

from shardtrain import deferred_init, full_state_dict
from shardtrain.plan.config import load_config
from shardtrain.tensor.subclasses import inner_tensors
from tests.models import VOCABULARY, labelled_loss
from tests.training import Task, ddp_state, noting, train

FORMATS = ("nf4", "fp4", "int8", "torchao")


def tokens():
    return torch.randint(VOCABULARY, (2, 8))


def settings(kind):
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return hf.TorchAoConfig(Int8WeightOnlyConfig())
    if kind == "int8":
        return hf.BitsAndBytesConfig(load_in_8bit=True)
    return hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=kind == "nf4",
        bnb_4bit_quant_storage=torch.uint8 if kind == "nf4" else torch.bfloat16,
    )


def write_llama(folder, width=32, depth=2, seed=0):
    torch.manual_seed(seed)
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 3 // 2,
        num_hidden_layers=depth,
        num_attention_heads=2,
        attention_bias=True,
        initializer_range=1 / width**0.5,
    )
    net = hf.LlamaForCausalLM(config)
    for name, parameter in net.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    net.save_pretrained(folder)
    return folder


def load(folder, kind=None):
    """Without a `kind`, the folder is quantised already."""
    hf.utils.logging.disable_progress_bar()
    given = {"quantization_config": settings(kind)} if kind else {}
    return hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **given
    )


def qlora(folder, kind=None, *, deferred=False, recompute=False, **lora):
    import peft

    with deferred_init() if deferred else nullcontext():
        net = peft.prepare_model_for_kbit_training(load(folder, kind), recompute)
        options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **lora}
        net.config.use_cache = False
        return Task(peft.get_peft_model(net, peft.LoraConfig(**options)), labelled_loss).train()


def for_ddp(make_module):
    """DDP would send the codes without their scales, and cannot send torchao's tensors at all."""
    torch.manual_seed(0)
    module = make_module()
    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, frozen)
    return module


def flat(state):
    return {
        (name, type(value).__name__, number): part.view(torch.uint8) if is_codes else part
        for name, value in state.items()
        for number, part in enumerate(inner_tensors(value))
        for is_codes in [part.dtype == torch.bfloat16 and part.shape[1:] == (1,)]
    }


def assert_same(found, expected, atol=1e-5):
    """Unsharded, bitsandbytes leaves a layer's bias in the dtype of its last input."""
    biases = {n: value.to(expected[n].dtype) for n, value in found.items() if n.endswith(".bias")}
    torch.testing.assert_close(flat(found | biases), flat(expected), rtol=0, atol=atol)


def assert_equals_ddp(reference, variants, *, batch=tokens, mesh=None, atol=1e-5, **arguments):
    """`variants` are pairs of a way to build the module and a sharding. Returns the last module."""
    size = torch.distributed.get_world_size()
    arguments["tensor"] = load_config({"mesh": mesh or {}}).resolve_mesh(size)
    expected = ddp_state(partial(for_ddp, reference), batch, **arguments)
    firsts = [(n, p) for n, p in for_ddp(reference).named_parameters() if p.requires_grad]
    # Most must move by more than weight decay alone would do.
    moves = [((expected[n] - p).abs() - 0.004 * p.abs()).max() for n, p in firsts]
    assert torch.stack(moves).median() > 20 * atol
    for make_module, sharding in variants:
        with noting(f"with {make_module} and {sharding}"):
            module = train(make_module, batch, {"mesh": mesh or {}, **sharding}, **arguments)
            assert_same(full_state_dict(module), expected, atol)
    return module
