from shardtrain.checkpoint.find import newest_checkpoint
from tests.checkpoint.support import assert_close, fit, unsharded


def test_default_checkpointing_resumes_on_more_ranks(ranks, tmp_path):
    ranks(2, fit, 2, enable_checkpointing=True, default_root_dir=tmp_path)
    path = newest_checkpoint(tmp_path / "checkpoints")
    assert path.endswith("epoch=0-step=2.ckpt")
    for weights in ranks(3, fit, 6, ckpt_path=path, job={"seed": 1}):
        assert_close(weights, unsharded(6))
