"""The channel between the supervisor and its ranks, with both ends in this process."""

import contextlib
import pickle
import threading

import pytest

from omnidist.control.supervisor_link import CHANNEL_FILE, SupervisorLink
from omnidist.launcher.channel import Channel
from omnidist.system import processes
from support.jobs import wait_until


@pytest.fixture(params=[True, False], ids=["abstract socket", "loopback"])
def channel(request, monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "LINUX", processes.LINUX and request.param)
    with contextlib.closing(Channel(tmp_path, {})) as channel:
        yield channel


def received(channel, count):
    found = []
    wait_until(
        lambda: channel.wait(0) or found.extend(channel.receive()) or len(found) >= count, 30
    )
    return found


def test_reports_keep_their_order_and_an_unfinished_one_holds_up_no_other(channel, tmp_path):
    links = [SupervisorLink(tmp_path, rank) for rank in range(3)]
    with links[2].connect() as stopped:
        stopped.sendall(pickle.dumps((2, None, {"pid": 1}))[:-3])
        assert all(links[number % 2].report(pid=number) for number in range(20))
        assert received(channel, 20) == [(number % 2, {"pid": number}) for number in range(20)]
    wait_until(lambda: not list(channel.receive()) and not channel.has_open_connections(), 30)


def test_a_question_waits_for_its_answer_and_both_may_be_long(channel, tmp_path):
    link, data, answers = SupervisorLink(tmp_path), bytes(range(256)) * 40_000, []
    (thread := threading.Thread(target=lambda: answers.append(link.ask(7, result=data)))).start()
    assert received(channel, 1) == [(0, {"result": data})] and not answers
    channel.answers[7] = pickle.dumps(data[::-1])
    channel.wait(0)
    thread.join(30)
    assert answers == [data[::-1]] and link.ask("unanswered", 0.01) is None


def test_a_message_with_another_secret_is_ignored(channel, tmp_path):
    link, file = SupervisorLink(tmp_path), tmp_path / CHANNEL_FILE
    file.write_text(f"{'0' * 32} {file.read_text().split()[1]}")
    SupervisorLink(tmp_path).report(pid=1)
    link.report(pid=2)
    assert received(channel, 1) == [(0, {"pid": 2})]


def test_without_a_supervisor_nothing_is_reported_or_answered(channel, tmp_path):
    channel.close()
    for link in SupervisorLink(), SupervisorLink(tmp_path):
        assert (link.report(pid=1), link.ask("task")) == (False, None)
