import contextlib

import pytest

from tests.cli.support import callback, environment, execute, finished, started
from tests.launch.hosts import host, needs
from tests.launch.support import AWKWARD, JOB, LAUNCH, assert_ends_like

pytestmark = pytest.mark.timeout(600)

ADDRESSES = {"node0": "192.0.2.1", "node1": "192.0.2.2"}


@pytest.fixture
def nodes(tmp_path):
    with contextlib.ExitStack() as stack:
        nodes = []
        for name in ADDRESSES:
            # As on Debian, a node's own name means loopback, and Gloo would go by that.
            addresses = {"localhost": "127.0.0.1", **ADDRESSES, name: "127.0.1.1"}
            hosts_file = tmp_path / f"hosts-{name}"
            hosts_file.write_text("".join(f"{at} {other}\n" for other, at in addresses.items()))
            nodes.append(stack.enter_context(host(name, hosts_file)))
        ends = [["name", "eth0", "netns", node.pid] for node in nodes]
        execute(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], tmp_path)
        for node, address in zip(nodes, ADDRESSES.values(), strict=True):
            node.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
            node.run("ip", "link", "set", "eth0", "up")
        yield nodes


def on_both(nodes, folder, arguments, status=0):
    """`arguments(node_rank)` are given to torchrun.sh on each node."""
    env = environment(folder)
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, node in enumerate(nodes):
            script = [LAUNCH / "torchrun.sh", "--skip-check", *arguments(rank)]
            command = node.command(
                *script, "trainer.num_nodes=2", "trainer.devices=1", folder=folder
            )
            processes.append(stack.enter_context(started(command, folder, env)))
        return [finished(process, status) for process in processes]


@pytest.mark.slow
def test_one_node_is_checked_and_trained_with_its_arguments_unchanged(tmp_path, unbroken):
    execute([LAUNCH / "torchrun.sh", *JOB, "check.stages=[plan]", f"run_dir={AWKWARD}"], tmp_path)
    assert list((tmp_path / AWKWARD).rglob("*.json")), "the dry run's report"
    assert_ends_like(tmp_path / AWKWARD, unbroken)


@needs()
def test_two_nodes_lose_a_worker_and_end_on_an_unbroken_runs_weights(nodes, tmp_path, unbroken):
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=job"]
    kill = callback("Signal", name="SIGKILL", batch=5, rank=1, once="killed")
    job = [*JOB, "callbacks.checkpoint.every_n_train_steps=3", *kill]
    results = on_both(nodes, tmp_path, lambda _: [*options, "--max-restarts=3", "--", *job])
    [run_dir] = (tmp_path / "runs").iterdir()
    assert (tmp_path / "killed").exists()
    shown = "".join(result.stdout for result in results)
    assert shown.count(f"Resuming from {run_dir}/checkpoints/step-3.ckpt") == 1
    assert_ends_like(run_dir, unbroken)


@pytest.mark.slow
def test_a_restart_is_not_stopped_by_the_failure_that_caused_it(tmp_path, unbroken):
    fail = callback("Fail", batch=5, rank=1, once="failed")
    job = [*JOB, "callbacks.checkpoint.every_n_train_steps=3", *fail, "run_dir=run"]
    execute([LAUNCH / "torchrun.sh", "--skip-check", "--max-restarts=1", "--", *job], tmp_path)
    assert (tmp_path / "failed").exists()
    assert_ends_like(tmp_path / "run", unbroken)


@needs()
def test_nodes_whose_plans_differ_are_refused(nodes, tmp_path):
    def arguments(rank):
        rule = "sharding.rules.a={match:net.norm,spec:replicate}"
        return ["--master-addr=node0", f"--node-rank={rank}", "--", *JOB, *[rule] * rank]

    first, _ = on_both(nodes, tmp_path, arguments, status=1)  # torchrun's own status
    assert "error: sharding" in first.stderr, first.stderr
    assert not list(tmp_path.glob("runs/*/metrics.csv"))
    assert len(list((tmp_path / "runs").iterdir())) == 1
