import json
import socket
import stat
import threading
import time
from collections import Counter

import msgspec
import numpy as np
import pytest
import zmq

from hpctune.config.site import Site
from hpctune.model.plan import FAN_OUT, Down, Message, Plan, RegionSettings, Report, Round, Up, parent_of
from hpctune.model.settings import Setting
from hpctune.protocol import peers
from hpctune.protocol.peers import Peers, listening_address
from hpctune.protocol.roster import PATIENCE_S, QUIET_S, Roster
from hpctune.slurm.placement import Placement
from tests.support.slurm import wait_for

LOOPBACK = Site(peer_interface="127.0.0.1")


@pytest.fixture
def make_peers(tmp_path):
    made = []

    def make(index, site=LOOPBACK):
        made.append(Peers(tmp_path, Placement(index, 2, 0, 1, "n", index, 2, "7", "7.0"), index, site))
        return made[-1]

    yield make
    for end in made:
        end.close()


def up(overhead_s, name="é"):
    return Up(Report(overhead_s=overhead_s, busiest=[((name,), 0.5)]))


def deliver(sender, addressee, message):
    """Send until the message arrives, as a policy does; returns it as received."""
    got = []

    def arrived():
        sender.advance(), addressee.advance()
        sender.send(message)
        got.extend(each for each in addressee.receive() if each.body == message.body)
        return got

    wait_for(arrived, "a message")
    return got[0]


def card_of(leader, tmp_path):
    path = tmp_path / ".peers/7.0/0"
    wait_for(lambda: (leader.advance(), path.exists())[1], "the leader's address")
    return path


def test_messages_go_both_ways_and_the_folder_is_private_and_tidied(make_peers, tmp_path):
    follower, leader = make_peers(1), make_peers(0)

    settings = RegionSettings(("main",), Setting(core=2000), [Setting(core=1500, gpu=900)], 0.0)
    down = Down(Plan(1.0, 7, [Round(1.5, 0.2, 6, [2], [4], [settings])]), [])
    assert deliver(follower, leader, Message(0, up(np.float64(1.5))))[:2] == (1, up(1.5))
    assert deliver(leader, follower, Message(1, down))[:2] == (0, down)
    assert stat.S_IMODE(card_of(leader, tmp_path).stat().st_mode) == 0o600
    leader.close()
    wait_for(lambda: not (tmp_path / ".peers").exists(), "the folder to go")


def test_a_message_is_stamped_when_it_arrives_and_not_when_it_is_collected(make_peers):
    leader, follower = make_peers(0), make_peers(1)
    deliver(follower, leader, Message(0, up(1)))

    for sender, addressee, node in (leader, follower, 1), (follower, leader, 0):
        delays_s = []
        for number in range(2, 7):
            before_s = time.monotonic()
            sender.send(Message(node, up(number)))
            after_s = time.monotonic()
            time.sleep(0.1)
            for message in addressee.receive():
                if message.body == up(number):
                    assert before_s <= message.sent_s <= min(after_s, message.received_s)
                    delays_s.append(message.received_s - message.sent_s)
        assert min(delays_s) < 0.05


def test_no_arrival_is_missed_while_both_ends_send(make_peers):
    leader, follower = make_peers(0), make_peers(1)
    deliver(follower, leader, Message(0, up(-1)))

    for number in range(200):
        leader.send(Message(1, up(number)))
        follower.send(Message(0, up(number)))
        for end in leader, follower:
            deadline_s = time.monotonic() + 30
            while up(number) not in [message.body for message in end.receive()]:
                assert time.monotonic() < deadline_s
                time.sleep(0.0005)


def test_settings_travel_as_values_and_as_keys():
    body = {Setting(core=np.int64(1800), gpu=900): [Setting(), Setting(uncore=1200)]}
    encoded = peers._ENCODER.encode(body)
    assert (
        msgspec.msgpack.decode(encoded, type=dict[Setting, list[Setting]], dec_hook=peers._to_setting) == body
    )


def test_a_message_of_another_release_is_dropped(make_peers, tmp_path):
    leader, heard = make_peers(0), []
    card = json.loads(card_of(leader, tmp_path).read_text())
    with zmq.Context() as context, context.socket(zmq.DEALER) as other:
        other.linger, other.curve_serverkey = 0, card["key"].encode()
        other.curve_publickey, other.curve_secretkey = zmq.curve_keypair()
        other.connect(card["endpoint"])
        for envelope in [1, up(8)], [1, ["Sideways", 3], 0.0], [1, up(9), 0.0]:
            other.send(msgspec.msgpack.encode(envelope))
        wait_for(lambda: (heard.extend(leader.receive()), heard)[1], "a message")
    assert [message.body for message in heard] == [up(9)]


def test_closing_ends_the_threads(make_peers):
    before = set(threading.enumerate())
    leader, follower = make_peers(0), make_peers(1)
    deliver(follower, leader, Message(0, up(1)))
    leader.close(), follower.close()
    wait_for(lambda: set(threading.enumerate()) <= before, "the threads to end")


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
            stranger.send(msgspec.msgpack.encode([1, up(9), 0.0]), zmq.NOBLOCK)
            assert turned_away.poll(30_000)
            stranger.disable_monitor()

    assert leader.receive() == []
    assert deliver(make_peers(1), leader, Message(0, up(1))).node == 1


def test_an_address_that_others_could_have_read_is_not_used(make_peers, tmp_path):
    card_of(make_peers(0), tmp_path).chmod(0o644)
    follower = make_peers(1)

    wait_for(lambda: (follower.send(Message(0, up(1))), follower.problem)[1], "a complaint")
    assert "other users" in follower.problem


def test_a_peer_that_reads_nothing_or_has_gone_blocks_nobody(make_peers):
    leader, follower = make_peers(0), make_peers(1)
    deliver(follower, leader, Message(0, up(1)))
    bulky = up(1, "x" * 100_000)

    for _ in range(500):
        leader.send(Message(1, bulky))
    assert len(follower.receive()) < 500
    leader.close()
    for node in [0, 5] * 500:
        follower.send(Message(node, bulky))
    assert follower.problem is None


def test_the_site_chooses_the_port_and_a_taken_one_is_reported(make_peers, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        site = Site(peer_interface="lo", peer_ports=(port, port))
        unlucky = make_peers(0, site=site)
        wait_for(lambda: (unlucky.advance(), unlucky.problem)[1], "a complaint")

    assert "peer_ports" in unlucky.problem
    assert f"tcp://127.0.0.1:{port}" in card_of(make_peers(0, site=site), tmp_path).read_text()


def test_a_job_launched_over_loopback_listens_there():
    assert listening_address(Site(), {"SLURM_LAUNCH_NODE_IPADDR": "127.0.1.1"}) == "127.0.0.1"


def unnumbered(size, local_size=4):
    return Placement(0, size, 0, local_size, "n", None, None, "7", "7.0")


def test_nodes_that_the_launcher_does_not_number_are_found_until_their_ranks_add_up(tmp_path):
    rosters = {first: Roster(tmp_path / "p", unnumbered(2048), first) for first in range(2044, -1, -4)}
    first_looks = [roster.look(0)[0] for roster in rosters.values()]  # the node of rank 0 comes last
    assert not any(first_looks[:-1])
    numbers = rosters[2044].look(1)[0]
    assert numbers == first_looks[-1] == list(range(0, 2048, 4))
    assert max(Counter(map(parent_of, range(1, len(numbers)))).values()) == FAN_OUT


@pytest.mark.parametrize(("size", "wait_s"), [(12, PATIENCE_S), (None, QUIET_S)])
def test_a_list_that_may_lack_a_node_is_used_after_a_while_and_still_grows(tmp_path, size, wait_s):
    first, second, late = (Roster(tmp_path, unnumbered(size), number) for number in (0, 4, 8))
    second.look(0)
    assert [first.look(now_s)[0] for now_s in (0, wait_s - 0.1, wait_s)] == [[], [], [0, 4]]
    late.look(20)
    first.look(20)
    assert first.look(20 + wait_s)[0] == [0, 4, 8]


def test_unnumbered_nodes_form_a_tree_over_loopback(tmp_path):
    ends = {n: Peers(tmp_path, unnumbered(40 * 4), n, LOOPBACK) for n in range(156, -1, -4)}
    heard = {}

    def all_heard():
        for number, end in ends.items():
            end.advance()
            heard.update((message.node, number) for message in end.receive())
            if number and end.numbers:
                end.send(Message(end.numbers[parent_of(end.numbers.index(number))], up(1)))
        return len(heard) == 39

    try:
        wait_for(all_heard, "every node's report")
    finally:
        for end in ends.values():
            end.close()
    assert Counter(heard.values()) == {0: 16, 4: 16, 8: 7}
