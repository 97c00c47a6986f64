import pytest
import yaml

from tests.cli.support import ROOT

RECIPE = "# @package _global_\n# caf\xe9\nmodel:\n  lr: 1e-4\ntrainer:\n  max_steps: 7\n"
RULES = "rules:\n  mlp: {match: '*.mlp', spec: Chunk}\n"


@pytest.fixture
def config(command):
    return lambda *args: yaml.safe_load(command(*args, "--cfg", "job", "--resolve").stdout)


def test_help_lists_every_recipe_and_preset(command):
    shown = command("--help").stdout
    for file in [*ROOT.glob("recipes/*.yaml"), *ROOT.glob("configs/sharding/*.yaml")]:
        assert f"\n  {file.stem} " in shown


def test_the_config_has_the_documented_keys(config):
    assert set(config()) == {
        *("model", "data", "trainer", "strategy", "sharding", "callbacks", "logger"),
        *("seed", "run_dir", "ckpt_path", "dry_run", "check"),
    }


def test_flags_work_before_between_and_after_overrides(command):
    args = ["seed=3", "--cfg", "job", "data.seed=${seed}", "-p", "data.seed", "--resolve"]
    assert command(*args).stdout == "3\n"


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_new_and_existing_keys_take_any_prefix(config, prefix):
    trainer = config(f"{prefix}trainer.max_steps=5", f"{prefix}trainer.min_steps=2")["trainer"]
    assert (trainer["max_steps"], trainer["min_steps"]) == (5, 2)


@pytest.mark.parametrize("path", ["my texts/a (1).txt", "it's [new]", "a=b", "données/文.txt"])
def test_paths_need_no_quotes(config, tmp_path, path):
    cfg = config(f"data.path={path}", f"run_dir={path}")
    assert (cfg["data"]["path"], cfg["run_dir"]) == (path, str(tmp_path / path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them_read_like_clean_ones(config, tmp_path, encoding):
    for name, text in (("my recipe.yml", RECIPE), ("rules.yaml", RULES)):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    cfg = config("recipe=my recipe.yml", f"sharding={tmp_path / 'rules.yaml'}")
    assert (cfg["model"]["lr"], cfg["trainer"]["max_steps"]) == (1e-4, 7)
    assert cfg["sharding"] == yaml.safe_load(RULES)


@pytest.mark.parametrize(
    ("recipes", "presets", "flags"),
    [
        ("recipes", "configs/sharding", []),
        ("own/recipe", "own/sharding", ["--config-dir", "own"]),
    ],
)
def test_the_users_own_files_win_over_packaged_ones(config, tmp_path, recipes, presets, flags):
    for folder, text in ((recipes, RECIPE), (presets, RULES)):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "gpt.yaml").write_text(text, "utf-8")
    cfg = config("recipe=gpt", "sharding=gpt", *flags)
    assert (cfg["trainer"]["max_steps"], list(cfg["sharding"]["rules"])) == (7, ["mlp"])


def test_a_recipe_can_extend_another_and_have_variables(config, tmp_path):
    (tmp_path / "r.yaml").write_text("defaults: [llama_70b]\nn: 3\ntrainer: {num_nodes: '${n}'}")
    cfg = config("recipe=r.yaml")
    assert (cfg["trainer"]["num_nodes"], cfg["sharding"]["mesh"]["tensor"]) == (3, 8)


def test_no_built_in_setting_reaches_the_users_own_model(config, tmp_path):
    (tmp_path / "r.yaml").write_text("model: {_target_: my.Model, n: 1}\ndata: {_target_: my.Data}")
    typed = ["model._target_=my.Model", "model.n=1", "data._target_=my.Data"]
    for cfg in (config(*typed), config("recipe=r.yaml")):
        assert cfg["model"] == {"_target_": "my.Model", "n": 1}
        assert cfg["data"] == {"_target_": "my.Data"}
        assert (cfg["trainer"]["max_steps"], cfg["trainer"]["gradient_clip_val"]) == (-1, None)
        assert "val_check_interval" not in cfg["trainer"]


def test_a_recipes_data_settings_go_with_its_data_class(config):
    cfg = config("recipe=llama_8b", "data.rows=5", "data._target_=my.Data")
    assert cfg["data"] == {"_target_": "my.Data", "rows": 5}
    assert cfg["model"]["config"]["hidden_size"] == 4096


def test_a_runs_config_is_a_recipe_for_the_same_job(config, tmp_path):
    cfg = config("recipe=unequal_cards", "seed=4", "run_dir=here")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(cfg))
    assert config("recipe=config.yaml") == cfg


def test_all_starts_of_a_slurm_job_share_a_folder_that_no_other_command_has(config, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "6", "SLURM_NNODES": "2"}.items():
        monkeypatch.setenv(name, value)
    first = config("seed=1")
    assert (first["trainer"]["devices"], first["trainer"]["num_nodes"]) == (3, 2)
    assert first["run_dir"] == config("seed=1")["run_dir"] != config("seed=2")["run_dir"]
