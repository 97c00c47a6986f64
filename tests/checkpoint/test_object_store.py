"""Saving, pruning, failing and resuming through s3fs, on an S3 server that the tests start."""

import logging
import os
import re
import threading
from types import SimpleNamespace

import fsspec
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from moto.server import create_backend_app
from werkzeug.serving import make_server

from shardtrain import ShardingError, full_state_dict
from tests.checkpoint.support import Job, assert_close, unsharded
from tests.ranks import RankError
from tests.training import quiet_trainer

pytestmark = pytest.mark.ranks("gloo")


@pytest.fixture(scope="module")
def server():
    """`server.meddle(change)` sees each change to an object, and may return a fault for it."""
    app, state = create_backend_app("s3"), SimpleNamespace()

    def serve(environ, start_response):
        method, fault = environ["REQUEST_METHOD"], None
        if method not in ("GET", "HEAD") and environ["PATH_INFO"].strip("/").count("/"):
            fault = state.meddle(f"{method} {environ['PATH_INFO']}")
        if fault is None:
            return app(environ, start_response)
        if fault == "applied":
            list(app(environ, lambda *args: None))
        start_response("403 Forbidden", [("Content-Length", "0"), ("Connection", "close")])
        return []

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{http.server_port}"
    # With keys given, the client asks nothing but this server.
    state.options = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
    state.options["client_kwargs"] = {"region_name": "eu-west-1"}
    state.fs = fsspec.filesystem("s3", **state.options, use_listings_cache=False)
    state.fs.mkdir("bucket")
    yield state
    http.shutdown()


def fit(options, folder, epochs, pid_file=None):
    """The step that it resumed from, and the weights or the error."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    fsspec.config.conf["s3"] = options
    if pid_file:
        with open(pid_file, "a") as file:
            print(os.getpid(), file=file)
    module, began = Job(), []
    module.on_train_start = lambda: began.append(module.global_step)
    saver = ModelCheckpoint(folder, "{step}", save_last=True)
    trainer = quiet_trainer(None, max_epochs=epochs, callbacks=[saver], enable_checkpointing=True)
    try:
        trainer.fit(module, ckpt_path="last")
    except ShardingError as error:
        return began[0], str(error)
    return began[0], full_state_dict(module)


def names_in(server, folder):
    return sorted({path.split("/")[2] for path in server.fs.find(folder)})


def test_a_run_saves_prunes_and_resumes_under_a_name_with_brackets(ranks, server):
    server.meddle = lambda change: None
    folder, neighbour = "s3://bucket/run[1]", "bucket/run1/step=2.ckpt/file"
    server.fs.pipe_file(neighbour, b"another run's, whose name the brackets would match")
    ranks(2, fit, server.options, folder, 2)
    began, weights = ranks(3, fit, server.options, folder, 3)[0]
    assert began == 4
    assert_close(weights, unsharded(6))
    assert names_in(server, folder) == ["last.ckpt", "step=6.ckpt"]
    assert server.fs.exists(neighbour)


# In the second epoch's saves: the change, and the step of the newest complete checkpoint before it.
MOMENTS = {
    "a shard": (r"PUT .*step=4.ckpt/__1_", 2),
    "the metadata": (r"PUT .*step=4.ckpt/\.metadata$", 2),
    "pruning": (r"(DELETE|POST) .*step=2.ckpt/__", 4),
    "the copy's shard": (r"PUT .*last.ckpt/__0_", 4),
    "the copy's metadata": (r"PUT .*last.ckpt/\.metadata$", 4),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("fault", ["refused", "applied", "killed"])
def test_no_fault_loses_the_newest_complete_checkpoint(ranks, server, tmp_path, moment, fault):
    (pattern, newest), folder = MOMENTS[moment], f"s3://bucket/{tmp_path.name}"
    server.meddle, hits = lambda change: None, []
    ranks(2, fit, server.options, folder, 1)

    def meddle(change):
        if not re.match(pattern, change):
            return None
        hits.append(change)
        for pid in (tmp_path / "pids").read_text().split() if fault == "killed" else ():
            os.kill(int(pid), 9)
        return fault

    server.meddle = meddle
    if fault == "killed":
        with pytest.raises(RankError, match="died"):
            ranks.alone(2, fit, server.options, folder, 2, tmp_path / "pids")
    else:
        for _, outcome in ranks(2, fit, server.options, folder, 2):
            assert isinstance(outcome, str) == (moment != "pruning"), "all ranks raise, or none"
    assert hits
    server.meddle = lambda change: None
    began, weights = ranks(2, fit, server.options, folder, 3)[0]
    assert began == (4 if (moment, fault) == ("the metadata", "applied") else newest)
    assert_close(weights, unsharded(6))
