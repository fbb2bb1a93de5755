import json
import resource
import socket
import stat
import time
from collections import Counter

import msgspec
import pytest
import zmq

from hpctune.config.site import Site
from hpctune.model.tree import parent_of
from hpctune.policies.policy import Letter
from hpctune.protocol.peers import Peers, listening_address
from hpctune.simulation import cluster, job
from tests.support.slurm import wait_for
from tests.support.tuning import TOP, region, run

LOOPBACK = Site(peer_interface="127.0.0.1")


@pytest.fixture
def make_peers(tmp_path):
    made = []

    def make(index, count=2, site=LOOPBACK, run_id="7.0"):
        made.append(Peers(tmp_path, run_id, index, count, site))
        return made[-1]

    yield make
    for peers in made:
        peers.close()


def deliver(sender, addressee, letter):
    """Send until the letter arrives, as a policy does; returns it as received."""
    got = []

    def arrived():
        sender.send([letter])
        sender.receive()
        got.extend(each for each in addressee.receive() if each.body == letter.body)
        return got

    wait_for(arrived, "a letter")
    return got[0]


def card_of(leader, tmp_path):
    path = tmp_path / ".peers/7.0/0"
    wait_for(lambda: leader.receive() or path.exists(), "the leader's address")
    return path


def test_letters_go_both_ways_and_the_meeting_place_is_private_and_tidied(make_peers, tmp_path):
    follower, leader = make_peers(1), make_peers(0)

    assert deliver(follower, leader, Letter(0, {"up": [1.5, "é"]})) == Letter(1, {"up": [1.5, "é"]})
    assert deliver(leader, follower, Letter(1, {"down": 2})) == Letter(0, {"down": 2})
    assert stat.S_IMODE(card_of(leader, tmp_path).stat().st_mode) == 0o600
    leader.close()
    wait_for(lambda: not (tmp_path / ".peers").exists(), "the meeting place to go")


@pytest.mark.parametrize("has_wrong_key", [False, True])
def test_a_sender_without_the_secret_is_not_heard(make_peers, tmp_path, has_wrong_key):
    leader = make_peers(0)
    endpoint = json.loads(card_of(leader, tmp_path).read_text())["endpoint"]
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        if has_wrong_key:
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey = zmq.curve_keypair()[0]
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as turned_away:
            stranger.connect(endpoint)
            stranger.send(msgspec.msgpack.encode([1, {"from": "stranger"}]), zmq.NOBLOCK)
            assert turned_away.poll(30_000)
            stranger.disable_monitor()

    assert leader.receive() == []
    assert deliver(make_peers(1), leader, Letter(0, {"from": "peer"})).node == 1


def test_an_address_that_others_could_have_read_is_not_used(make_peers, tmp_path):
    card_of(make_peers(0), tmp_path).chmod(0o644)
    follower = make_peers(1)

    wait_for(lambda: follower.send([Letter(0, {})]) or follower.problem, "a complaint")
    assert "other users" in follower.problem


def test_a_peer_that_reads_nothing_or_has_gone_blocks_nobody(make_peers):
    leader, follower = make_peers(0), make_peers(1)
    deliver(follower, leader, Letter(0, {}))
    bulky = {"load": "x" * 100_000}

    leader.send([Letter(1, bulky)] * 500)
    assert len(follower.receive()) < 500
    leader.close()
    follower.send([Letter(0, bulky), Letter(5, bulky)] * 500)
    assert follower.problem is None


def test_the_site_chooses_the_port_and_a_taken_one_is_reported(make_peers, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        site = Site(peer_interface="lo", peer_ports=(port, port))
        unlucky = make_peers(0, site=site)
        wait_for(lambda: unlucky.receive() or unlucky.problem, "a complaint")

    assert "peer_ports" in unlucky.problem
    assert f"tcp://127.0.0.1:{port}" in card_of(make_peers(0, site=site), tmp_path).read_text()


def test_a_job_launched_over_loopback_listens_there():
    assert listening_address(Site(), {"SLURM_LAUNCH_NODE_IPADDR": "127.0.1.1"}) == "127.0.0.1"


def test_64_agents_tune_in_step_over_loopback(make_peers, monkeypatch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    ends = [make_peers(index, 64) for index in range(64)]
    met = set()

    def all_met():
        for index, end in enumerate(ends):
            met.update(letter.node for letter in end.receive())
            end.send([Letter(parent_of(index), {})] if index and index not in met else [])
        return len(met) == 63

    wait_for(all_met, "the agents to meet")
    clusters = []

    class Wired(cluster.Cluster):
        """The job's clock is modelled, so each beat waits for the real network."""

        def tick(self, now_s):
            self.due = Counter()
            changed = super().tick(now_s)
            deadline_s = time.monotonic() + 30
            while due := +self.due:
                assert time.monotonic() < deadline_s
                for node in due:
                    for letter in filter(lambda letter: letter.body, ends[node].receive()):
                        self.agents[node].inbox.append((now_s, next(self._serial), letter))
                        self.due[node] -= 1
            clusters[:] = [self]
            return changed

        def _post(self, sender, letter, now_s):
            ends[sender].send([letter])
            self.due[letter.node] += 1

    monkeypatch.setattr(job, "Cluster", Wired)
    result = run(region(0), nodes=64, agents=64, windows=60)

    settings = {agent.policy.outcome().maps[0].trail[-1] for agent in clusters[0].agents}
    assert len(settings) == 1 and settings != {TOP}
    assert result.outcome.nodes_pooled == 64
    assert result.saving_percent > 5 and result.slowdown_percent < 5
