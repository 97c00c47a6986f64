"""Small models of many families, each with its loss, its batches and some explicit units."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from shardtrain.tasks.gpt import GPT
from tests.training import Task

VOCABULARY = 37


class Case(NamedTuple):
    net: Callable
    loss: Callable
    batch: Callable
    units: list

    def module(self):
        return Task(self.net(), self.loss)


def tokens():
    return torch.randint(VOCABULARY, (2, 7))


def vectors():
    return torch.randn(4, 6)


def images():
    return torch.randn(3, 3, 8, 8), torch.randint(5, (3,))


def next_token_loss(net, ids):
    return F.cross_entropy(net(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def labelled_loss(net, ids):
    return net(input_ids=ids, labels=ids).loss


def squared(net, inputs):
    return net(inputs).square().mean()


class Block(nn.Module):
    def __init__(self, width=6, hidden=10):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3, width=6):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 12, padding_idx=0)
        self.core = nn.Transformer(12, 2, 2, 2, 20, dropout=0.1, batch_first=True)
        self.head = nn.Linear(12, VOCABULARY)

    def forward(self, ids):
        return self.head(self.core(self.embed(ids), self.embed(ids.flip(1))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 9)
        self.lstm = nn.LSTM(9, 11, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(22, VOCABULARY)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


def conv_net():
    def stage(channels):
        return nn.Sequential(nn.Conv2d(channels, 7, 3, padding=1), nn.BatchNorm2d(7))

    parts = [stage(3), nn.ReLU(inplace=True), stage(7), nn.ReLU(inplace=True), stage(7)]
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 5))


def gpt():
    return GPT(vocab_size=VOCABULARY, context=8, width=24, layers=2, heads=6).net


def gpt2(**options):
    sizes = {"n_embd": 24, "n_layer": 2, "n_head": 6, "n_positions": 8, "vocab_size": VOCABULARY}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | options, bos_token_id=0, eos_token_id=0))


SIZES = {
    "hidden_size": 24,
    "intermediate_size": 36,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}


def causal(family, **options):
    sizes = {**SIZES, "num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 4}
    config = hf.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=2,
        **{**sizes, **options},
    )
    return hf.AutoModelForCausalLM.from_config(config)


def llama(**options):
    return causal("llama", **options)


def bert(**options):
    return hf.BertForMaskedLM(
        hf.BertConfig(**SIZES | options, vocab_size=VOCABULARY, max_position_embeddings=8)
    )


def vit(**options):
    return hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES | options, image_size=8, patch_size=4, num_labels=5)
    )


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, vocab_size=VOCABULARY, decoder_start_token_id=0)
    )


def mixtral():
    return causal("mixtral", num_local_experts=8, num_experts_per_tok=1)


def classifier_loss(net, batch):
    output = net(batch[0])
    return F.cross_entropy(getattr(output, "logits", output), batch[1])


CASES = {
    "gpt": Case(gpt, next_token_loss, tokens, ["*.attn", "*.mlp"]),
    "transformer": Case(Translator, next_token_loss, tokens, ["*.encoder", "*.layers.*", "*.head"]),
    "lstm": Case(Recurrent, next_token_loss, tokens, ["*.lstm", "*.embed"]),
    "conv": Case(conv_net, classifier_loss, images, ["net.0.*", "net.2"]),
    "gpt2": Case(gpt2, labelled_loss, tokens, ["*.h.*", "*.c_attn", "*.wpe"]),
    "llama": Case(llama, labelled_loss, tokens, ["*.self_attn", "*.mlp", "*.lm_head"]),
    "bert": Case(bert, labelled_loss, tokens, ["*.embeddings", "*.layer.*", "*.cls"]),
    "vit": Case(vit, classifier_loss, images, ["*.embeddings", "*.attention"]),
    "t5": Case(t5, labelled_loss, tokens, ["*.encoder", "*.block.*"]),
    "mixtral": Case(mixtral, labelled_loss, tokens, ["*.layers.*", "*.experts"]),
}
