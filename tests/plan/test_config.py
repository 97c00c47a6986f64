import pickle

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from shardtrain.errors import ConfigError
from shardtrain.plan.config import ShardingConfig, load_config
from shardtrain.plan.mesh import Mesh
from shardtrain.plan.plan import Options
from shardtrain.plan.rules import Parallel, Rule, Spec

CLEAN = """\
# Größe
mesh: {tensor: 2}
rules:
  table: {match: ["*.items"], spec: chunk, shares: [3, 1]}
  mlp: {match: ["*.up"], parallel: colwise, gather_output: true}
reduce_dtype: bfloat16
defer_reduce: true
"""


def refusal(source):
    with pytest.raises(ConfigError) as caught:
        load_config(source)
    return str(caught.value)


def saved(tmp_path, content):
    path = tmp_path / "sharding.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_config_reads_as_plain_comparable_data():
    config = load_config(yaml.safe_load(CLEAN))
    assert config.rules == (
        Rule(name="table", match=("*.items",), spec=Spec(kind="chunk", shares=(3, 1))),
        Rule(name="mlp", match=("*.up",), parallel=Parallel(kind="colwise", gather_output=True)),
    )
    assert config.options == Options(reduce_dtype=torch.bfloat16, defer_reduce=True)
    assert pickle.loads(pickle.dumps(config)) == config
    assert load_config(OmegaConf.create(CLEAN)) == config
    assert load_config(config) is config


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        f"\N{BYTE ORDER MARK}{CLEAN}".encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n  ", "\n\N{NO-BREAK SPACE}\N{NO-BREAK SPACE}"),
        CLEAN.replace("chunk", "Chunk").replace("bfloat16", "BF16").replace("true", "Yes"),
        CLEAN.replace('["*.up"]', '"*.up"').replace("2", '"2"'),
        "sharding:\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines()),
        f"---\n{CLEAN}...\n",
    ],
    ids=range(13),
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, content):
    assert load_config(saved(tmp_path, content)) == load_config(yaml.safe_load(CLEAN))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_short_file_is_never_taken_for_other_text(tmp_path, encoding):
    names = ["a", "é", "€", "Größe", "£5", "™©®", "“x”", "½", "déjà vu", "coding=cp1252 é"]
    for name in names + ["模型", "Привет", "😀", "───"] * (encoding != "cp1252"):
        for end in ("", "\n"):  # an even number of bytes may pass for UTF-16
            content = f"units: {name}{end}".encode(encoding)
            assert load_config(saved(tmp_path, content)).units == (name,)


def test_a_comment_in_any_code_page_is_passed_over(tmp_path):
    content = "# 二つ、です。\nunits: a\n".encode("shift_jis")
    assert load_config(saved(tmp_path, content)).units == ("a",)


@pytest.mark.parametrize("content", ["", "# nothing\n", "sharding:\n", "units: Auto\nrules: {}"])
def test_an_empty_file_gives_the_defaults(tmp_path, content, caplog):
    assert load_config(str(saved(tmp_path, content))) == load_config(None) == ShardingConfig()
    assert not caplog.records


def test_null_removes_a_rule_or_an_option():
    rules = {"gone": None, "kept": {"match": "*", "spec": "whole", "shares": None}}
    config = load_config({"rules": rules, "mesh": None})
    assert config == load_config({"rules": {"kept": {"match": "*", "spec": "whole"}}})


def test_aliases_and_interpolations_are_resolved(tmp_path):
    text = "rules:\n  a: &a {match: x, spec: whole}\n  b: {<<: *a, match: y}\n"
    assert load_config(saved(tmp_path, text)).rules[1].spec == Spec(kind="whole")
    app = OmegaConf.create({"n": 4, "sharding": {"mesh": {"tensor": "${n}"}}})
    assert load_config(app.sharding).mesh.tensor == 4
    app.sharding.mesh.tensor = "${missing}"
    assert refusal(app.sharding).startswith("sharding.mesh.tensor: ")


def laughs():
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 10))
    return "\n".join(["a0: &a0 [1]", *levels])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("rules:\n  a: {match: x}\n  a: {match: y}", "sharding.rules.a: given twice, on lines 2"),
        ("rules:\n  a:\n    match: *.weight", "in quotes"),
        ("mesh:\n\ttensor: 2", "instead of tabs"),
        ("mesh: {tensor: 2", "line 1"),
        ("compile: true\n---\ncompile: false", "one document"),
        ("units: !!python/name:os.getcwd", "not valid YAML"),
        ("units: 2024-13-01", "not valid YAML"),
        (bytes(range(256)), "not valid YAML"),
        ("- a list", "Give a mapping"),
        ("units: " + "[" * 5000, "16 levels"),
        ("units: &a [*a]", "16 levels"),
        (laughs(), "200,000 values"),
        ("#" * 2**20 + "\n", "1 MiB"),
    ],
    ids=range(13),
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, expected):
    assert expected in refusal(saved(tmp_path, content))


def test_a_missing_file_is_refused_with_the_nearest_name(tmp_path):
    path = saved(tmp_path, CLEAN)
    assert f"Did you mean {path}?" in refusal(tmp_path / "sharding.yml")
    assert "cannot read" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("config", "key", "fix"),
    [
        ({"rule": {}}, "rule", "Did you mean rules?"),
        ({"mesh": {"tensr": 2}}, "mesh.tensr", "Did you mean tensor?"),
        ({"mesh": [1, 2]}, "mesh", "a mapping"),
        ({"mesh": {"tensor": 0}}, "mesh.tensor", "1 or more"),
        ({"mesh": {"tensor": 1.5}}, "mesh.tensor", "whole number"),
        ({"mesh": {"tensor": True}}, "mesh.tensor", "whole number"),
        ({"mesh": {"shard": -1, "tensor": -1}}, "mesh", "only one axis"),
        ({"units": True}, "units", "auto, or globs"),
        ({"units": ["a", 3]}, "units[1]", "in quotes"),
        ({"compile": 3}, "compile", "true, false, or globs"),
        ({"defer_reduce": "maybe"}, "defer_reduce", "true or false"),
        ({"reduce_dtype": "int8"}, "reduce_dtype", "float32"),
        ({"collectives": "nativ"}, "collectives", "Did you mean native?"),
        ({"elementwise_optimizers": ["Lion"]}, "elementwise_optimizers[0]", "import path"),
        ({"rules": [{"match": "*"}]}, "rules", "each rule a name"),
        ({"rules": {"match": "*", "spec": "chunk"}}, "rules", "each rule a name"),
        ({"rules": {"a": {"spec": "chunk"}}}, "rules.a.match", "Give a glob"),
    ],
)
def test_a_wrong_key_is_named_with_its_fix(config, key, fix):
    message = refusal(config)
    assert message.startswith(f"sharding.{key}: ")
    assert fix in message


def boxes(*corners):
    shards = [{"offsets": offsets, "sizes": sizes, "rank": 0} for offsets, sizes in corners]
    return {"spec": "enumerable", "shards": shards}


@pytest.mark.parametrize(
    ("rule", "key", "fix"),
    [
        ({}, "", "Add spec or parallel"),
        ({"spec": "chunks"}, ".spec", "Did you mean chunk?"),
        ({"parallel": "columnwise"}, ".parallel", "Did you mean colwise?"),
        ({"spec": "chunk", "share": [1]}, ".share", "Did you mean shares?"),
        ({"dim": 1}, ".dim", "Set spec: chunk"),
        ({"spec": "replicate", "lookup": True}, ".lookup", "chunk or whole"),
        ({"parallel": "rowwise", "fused": [1, 1]}, ".fused", "Set parallel: colwise"),
        ({"spec": "chunk", "shares": [1, -1]}, ".shares", "not negative"),
        ({"spec": "chunk", "shares": [0, 0]}, ".shares", "not all zero"),
        ({"spec": "chunk", "shares": [1, float("nan")]}, ".shares[1]", "a number"),
        ({"spec": "chunk", "shares": [1], "ranks": [0, 1]}, ".shares", "2 shares"),
        ({"spec": "whole", "ranks": [0, 0]}, ".ranks", "once"),
        ({"spec": "whole", "ranks": [-1]}, ".ranks[0]", "0 or more"),
        ({"spec": "chunk", "dim": 1, "lookup": True}, ".dim", "by rows"),
        ({"lookup": True, "parallel": "vocab"}, "", "Remove one"),
        ({"parallel": "colwise", "fused": [1, 0]}, ".fused[1]", "1 or more"),
        ({"parallel": "colwise", "gather_output": True, "divide": "n"}, ".divide", "Remove"),
        ({"spec": "enumerable"}, ".shards", "offsets, sizes, rank"),
        ({"spec": "enumerable", "shards": [{"rank": 0}]}, ".shards[0].offsets", "missing"),
        (boxes(([0, 0], [2])), ".shards[0]", "each dimension"),
        (boxes(([0, 0], [2, 4]), ([2, 0], [2, 2]), ([1, 3], [3, 1])), ".shards", "0 and 2 overlap"),
    ],
)
def test_a_wrong_rule_is_named_with_its_fix(rule, key, fix):
    message = refusal({"rules": {"a": {"match": "*"} | rule}})
    assert message.startswith(f"sharding.rules.a{key}: ")
    assert fix in message


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({}, Mesh(shard=8)),
        ({"replicate": 2, "tensor": 2}, Mesh(replicate=2, shard=2, tensor=2)),
        ({"replicate": -1, "shard": 4}, Mesh(replicate=2, shard=4)),
        ({"replicate": -1}, Mesh(replicate=8)),
    ],
)
def test_one_axis_takes_the_ranks_that_are_left(sizes, expected):
    assert load_config({"mesh": sizes}).resolve_mesh(8, 4) == expected


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"tensor": 3}, "sharding.mesh: .*multiple of 3 ranks, but the job has 8"),
        ({"shard": 4}, "sharding.mesh: .*needs 4 ranks, but the job has 8"),
        ({"tensor": 8}, "sharding.mesh.tensor: .*span nodes.*1, 2 or 4"),
    ],
)
def test_a_mesh_must_fit_the_ranks_and_the_nodes(sizes, expected):
    with pytest.raises(ConfigError, match=expected):
        load_config({"mesh": sizes}).resolve_mesh(8, 4)
