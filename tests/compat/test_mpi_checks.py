"""The mpi4py shim's errors where MPI would hang or crash, and its use beside omnidist's calls."""

import copy
import os
import pickle
import re
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import omnidist as od
from omnidist import CollectiveTimeout, DeadlockError, MismatchError, PeerLostError, get_rank
from omnidist.compat import mpi
from omnidist.compat.mpi import MPI
from omnidist.runtime.group import current_communicator
from omnidist.system.clock import RunningTime
from support.jobs import free_port
from support.mpi_programs import DLPackOnly, blank, ramp, ring
from support.ranks import error_of, own

WORLD = MPI.COMM_WORLD


def line_of(function):
    """Return the file and line of the function's first statement."""
    return f"test_mpi_checks.py:{function.__code__.co_firstlineno + 1}"


def here(call, *args):
    return call(*args)


def there(call, *args):
    return call(*args)


def mismatches(room):
    """Return calls that differ between rank 0 and the rest, each after its error's pattern."""
    size, three, data = WORLD.size, room[:3], np.ones(100_000)
    each, add = room[: 3 * size], MPI.Op.Create(lambda x, y, datatype: None)
    length, dtype, root = own(3, 5), own("d", "l"), own(0, 1)
    many = own(40_000, 40_001)
    return [
        ("3 float64.*5 float64", WORLD.Allreduce, data[:length], room[:length]),
        ("0 float64.*3 float64", WORLD.Allreduce, MPI.IN_PLACE, room[: own(0, 3)]),
        ("40000 float64.*40001 float64", WORLD.Reduce, data[:many], room[:many]),
        ("float64.*int64", WORLD.Allreduce, MPI.IN_PLACE, three.view(dtype)),
        ("int32.*uint32", WORLD.Allreduce, MPI.IN_PLACE, three.view(own("i", "I"))),
        ("float64.*float32", WORLD.Allreduce, MPI.IN_PLACE, three.view(own("d", "f"))),
        ("SUM.*MAX", WORLD.Allreduce, data[:3], three, own(MPI.SUM, MPI.MAX)),
        ("user's operation.*SUM", WORLD.Allreduce, data[:3], three, own(add, MPI.SUM)),
        (
            "3 float64.*5 float64",
            WORLD.Allreduce,
            own(DLPackOnly, np.asarray)(data[:length]),
            room[:length],
        ),
        ("root=0.*root=1", WORLD.Reduce, data[:3], three, MPI.SUM, root),
        ("root=0.*root=1", WORLD.Bcast, three, root),
        ("root=0.*root=1", WORLD.Gather, data[:3], each, root),
        ("root=0.*root=1", WORLD.bcast, "text", root),
        ("root=0.*root=1", WORLD.reduce, data[:3], MPI.SUM, root),
        ("sends 24 bytes.*expects 40", WORLD.Bcast, room[:length]),
        ("sends 320000 bytes.*expects 320008", WORLD.Bcast, room[:many]),
        ("sends 40 bytes.*expects 24", WORLD.Gather, data[:length], each),
        ("sends 40 bytes.*expects 24", WORLD.Allgather, data[:length], each),
        ("sends 40 bytes.*expects 24", WORLD.Gatherv, data[:length], [each, [3] * size]),
        ("sends 24 bytes.*expects 40", WORLD.Scatter, data[: 3 * size], room[:length]),
        ("sends 24 bytes.*expects 40", WORLD.Scatterv, [data, [3] * size], room[:length]),
        (
            "sends 40 bytes.*expects 24",
            WORLD.Alltoall,
            data[: length * size],
            room[: length * size],
        ),
        (
            "sends 40 bytes.*expects 24",
            WORLD.Alltoallv,
            [data, [length] * size],
            [room, [3] * size],
        ),
        ("3 float64.*5 float64", WORLD.Scan, data[:length], room[:length]),
        ("Scan.*Exscan", own(WORLD.Scan, WORLD.Exscan), data[:3], three),
        ("Allreduce.*Reduce", own(WORLD.Allreduce, WORLD.Reduce), data[:3], three),
        ("bcast.*Bcast", own(WORLD.bcast, WORLD.Bcast), three),
        ("allgather.*allreduce", own(WORLD.allgather, WORLD.allreduce), 1),
        ("Barrier.*Dup", own(WORLD.Barrier, WORLD.Dup)),
        ("Barrier.*barrier", own(WORLD.Barrier, od.barrier)),
    ]


def test_calls_that_differ_raise_on_all_ranks_with_their_lines_and_write_nothing(several):
    def run():
        errors, room = [], blank(50_000)
        for pattern, *call in mismatches(room):
            errors.append((pattern, error_of(MismatchError, own(here, there), *call)))
            assert (room == 99).all(), pattern
            assert WORLD.allreduce(1) == WORLD.size
        return errors

    for errors in several.run(run):
        for pattern, error in errors:
            assert re.search(pattern, error, re.DOTALL), error
            assert line_of(here) in error and line_of(there) in error, error


def test_an_allreduce_that_fails_does_so_on_all_ranks(trio):
    def run():
        with pytest.raises((TypeError, MismatchError), match="unsupported operand"):
            WORLD.allreduce(None if WORLD.rank == 1 else 1)
        with pytest.raises(MismatchError, match=r"(?s)allreduce\(MAX\).*allreduce\(SUM\)"):
            WORLD.allreduce(1, MPI.SUM if WORLD.rank else MPI.MAX)
        return WORLD.allreduce(10 * WORLD.rank)

    assert trio.run(run) == [30] * 3


def test_create_with_groups_that_differ_raises(pair):
    def run():
        return error_of(MismatchError, WORLD.Create, WORLD.group.Incl(own([0, 1], [1, 0])))

    assert all("gave that group" in error for error in pair.run(run))


class OnAGpu:
    def __dlpack__(self, **options):
        raise AssertionError("its memory must not be asked for")

    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize("size", [1, 2], ids="shm-{}".format)
def test_what_would_give_garbage_or_write_past_the_end_is_refused(pools, size):
    def run():
        data, room, reduce = ramp(6, 0), blank(6), WORLD.Allreduce
        narrow = torch.from_numpy(room).view(torch.bfloat16)
        # Older releases of torch cannot export float8.
        narrowest = narrow.view(torch.float8_e4m3fn) if torch.__version__ >= "2.13" else narrow
        for kind, text, *call in [
            (TypeError, "declared as MPI.FLOAT", reduce, [data, MPI.FLOAT], [room, MPI.FLOAT]),
            (TypeError, "declared as MPI.LONG", reduce, MPI.IN_PLACE, [room, MPI.LONG]),
            (TypeError, "as MPI.FLOAT16_T", reduce, MPI.IN_PLACE, [narrow, MPI.FLOAT16_T]),
            (MPI.Exception, "cannot reduce bfloat16", reduce, MPI.IN_PLACE, narrow),
            (MPI.Exception, "float8", reduce, MPI.IN_PLACE, narrowest),
            (BufferError, "contiguous copy", reduce, data[::2], room[:3]),
            (BufferError, "contiguous copy", reduce, data[:3], torch.from_numpy(room)[::2]),
            (BufferError, "resolve_neg", WORLD.Bcast, torch.tensor([1j]).conj().imag),
            (
                (BufferError, RuntimeError),
                "gradient",
                WORLD.Bcast,
                torch.ones(2, requires_grad=True),
            ),
            (BufferError, "on a GPU", WORLD.Bcast, OnAGpu()),
            (TypeError, "array of objects", WORLD.Bcast, [np.array([None]), MPI.BYTE]),
            (TypeError, "lower case", WORLD.Send, {"a": 1}, 0),
            (TypeError, "not None", reduce, data, None),
            (ValueError, "does not lie in a buffer of 6", WORLD.Bcast, [room, 7]),
            (ValueError, "does not lie in", WORLD.Send, [data, 6, 1, MPI.DOUBLE], 0),
            (ValueError, "does not lie in", WORLD.Allgatherv, data, [room, [7] * size]),
            (MPI.Exception, "negative", WORLD.Allgatherv, data, [room, [-1] * size]),
            (MPI.Exception, "color must be", WORLD.Split, -1),
            (MPI.Exception, "COMM_TYPE_SHARED", WORLD.Split_type, 99),
            (MPI.Exception, "at most once", WORLD.group.Incl, [0, 0]),
            (MPI.Exception, "tag must be", WORLD.send, 1, 0, 1 << 31),
        ]:
            assert text in error_of(kind, *call)
            assert (room == 99).all(), text
        WORLD.Send(ramp(3, 0), WORLD.rank)
        assert "room for 16" in error_of(MPI.Exception, WORLD.Recv, [room[:2], 6], WORLD.rank)
        return room.tolist(), WORLD.allreduce(1)

    assert pools(size, "shm").run(run) == [([99] * 6, size)] * size


@pytest.mark.slow
def test_deadlocks_are_named(pools):
    """Each case deadlocks its own pool. They run at the same time, to save waiting."""

    def two_receives():
        error = error_of(DeadlockError, own(here, there), WORLD.recv, None, own(1, MPI.ANY_SOURCE))
        peer = 1 - WORLD.rank
        WORLD.send("first", peer)  # It may arrive before the peer has raised, and must not be lost.
        assert WORLD.sendrecv("second", peer, 1, recvtag=1) == "second"
        assert WORLD.iprobe() and WORLD.recv() == "first"
        return error

    def a_cycle_of_sends_that_wait():
        send, value = own(WORLD.ssend, WORLD.send, WORLD.Send), own(1, blank(1024))
        return error_of(DeadlockError, own(here, there), send, value, ring(WORLD)[0])

    def a_receive_and_a_barrier():
        return error_of(DeadlockError, own(here, there), own(WORLD.recv, WORLD.Barrier))

    def requests():
        other = WORLD.Dup()
        posted = [other.irecv(source=ring(other)[1]), WORLD.Irecv(blank(1), ring(WORLD)[1])]
        waits = MPI.Request.waitany, MPI.Request.Waitall, lambda _: None
        if get_rank() == 2:
            return error_of(DeadlockError, there, other.Probe, 1)
        return error_of(DeadlockError, own(here, there), own(*waits), posted)

    cases = [
        (pools(2, "shm"), two_receives, ["recv", "recv"]),
        (pools(3, "shm"), a_cycle_of_sends_that_wait, ["ssend", "send", "Send"]),
        (pools(2, "gloo"), a_receive_and_a_barrier, ["recv", "Barrier"]),
        (pools(3, "gloo"), requests, ["waitany", "Waitall", "Probe"]),
    ]
    with ThreadPoolExecutor(len(cases)) as threads:
        results = list(threads.map(lambda case: case[0].run(case[1]), cases))
    for (*_, calls), errors in zip(cases, results, strict=True):
        lines = [line_of(here), line_of(there), line_of(there)]
        for error in errors:
            found = re.findall(r"rank \d: (\w+) .*(test_mpi_checks.py:\d+)", error)
            assert found == list(zip(calls, lines, strict=False)), error


def test_a_finished_rank_fails_waits_but_neither_small_sends_nor_polls(pair):
    def run():
        if WORLD.Barrier() or WORLD.rank == 1:
            WORLD.send("last message", 0, 1)
            return od.shutdown()
        posted = WORLD.irecv(source=1, tag=2)
        assert "rank 1 has finished" in error_of(PeerLostError, WORLD.recv, None, 1, 3)
        assert WORLD.send("dropped", 1) is None and not WORLD.Isend(blank(500_000), 1).Test()
        assert "rank 1 has finished" in error_of(PeerLostError, WORLD.Send, blank(500_000), 1)
        assert posted.test() == (False, None) and not MPI.Request.Testall([posted])
        assert MPI.Request.Testsome([posted]) == [] and not WORLD.iprobe(1, 3)
        for wait in posted.wait, partial(WORLD.Probe, tag=3), partial(WORLD.ssend, 1, 1):
            assert "rank 1 has finished" in error_of(PeerLostError, wait)
        return WORLD.recv()

    assert pair.run(run) == ["last message", None]


@pytest.mark.parametrize("length", [8000, 1 << 20])
def test_a_sender_cannot_run_far_ahead_of_its_receiver(any_pair, length):
    most = (64 << 20) // length if length < 8192 else 0

    def run():
        data, received = np.zeros(length // 8, "q"), []
        for receive in WORLD.Recv, lambda data: WORLD.Irecv(data).Wait(), WORLD.Recv:
            if WORLD.rank == 1:
                while (request := WORLD.Isend(data, 0)).Test() and data[0] <= most:
                    data[0] += 1
            count = WORLD.bcast(data[0], 1)
            for _ in range(count + 1) if WORLD.rank == 0 else ():
                receive(data)
            assert data[0] == count and (WORLD.rank == 0 or request.Wait())
            received.append(count)
            data[0] = WORLD.allreduce(0)
        return received

    for count in any_pair.run(run)[0]:  # Either kind of receive makes room again.
        assert most // 4 <= count <= most


def test_unread_messages_of_a_freed_communicator_do_not_hold_up_later_sends(pools):
    def run():
        data, copy = blank(1000), WORLD.Dup()
        while WORLD.rank == 1 and copy.Isend(data, 0).Test():
            pass
        copy.Barrier()
        copy.Free()
        WORLD.Barrier()
        returns_at_once = WORLD.rank == 1 and WORLD.Isend(data, 0).Test()
        WORLD.Barrier()
        return returns_at_once

    assert pools(2, "shm").run(run)[1]


def test_sends_that_are_never_waited_for_take_no_lasting_memory(pools):
    def run():
        def send_many():
            for _ in range(500):
                WORLD.Isend(data, 0).Free() if WORLD.rank else WORLD.Recv(data)
            WORLD.Barrier()

        data = blank(1024)
        tracemalloc.start()
        for _ in range(10):
            send_many()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held

    assert pools(2, "shm").run(run)[1] < 500_000  # Each of the 5,000 would take 200 bytes.


def test_a_poll_connects_only_to_the_rank_that_it_is_for(pools):
    """Each connection takes five descriptors, which a large job does not have for every rank."""

    def run():
        assert not WORLD.iprobe(ring(WORLD)[0])
        connected = current_communicator().detector.router.zmq_link.sockets.connected_ranks()
        WORLD.Barrier()
        return connected

    assert pools(3, "gloo").run(run) == [[1], [2], [0]]


@pytest.mark.slow
def test_there_is_no_deadline_unless_the_user_sets_one(pools):
    def idle(comm, call, *arguments):
        """Make rank 1 wait for what its mocked clock reports as more than a day."""
        time.sleep(own(0.4, 0))
        with mock.patch.object(RunningTime, "seconds", lambda _: 100_000.0):
            return getattr(comm, call)(*arguments)

    def unset():
        for comm in WORLD, WORLD.Dup():
            assert idle(comm, *own(("send", "task", 1), ("recv",))) == own(None, "task")
        return idle(WORLD, "bcast", WORLD.rank), idle(comm, "bcast", WORLD.rank)

    def set_by(variables, **options):
        od.shutdown()
        with mock.patch.dict(os.environ, variables):
            od.init(**options)
        if WORLD.Barrier() or WORLD.rank == 1:
            assert "OMNIDIST_TIMEOUT" in error_of(CollectiveTimeout, idle, WORLD, "recv")
        WORLD.Barrier()

    pool = pools(2, "shm")
    assert pool.run(unset) == [(0, 0)] * 2
    pool.run(set_by, {"OMNIDIST_TIMEOUT": "10800"})
    pool.run(set_by, {}, timeout=5000)


def test_a_rank_may_join_a_day_late_and_the_parent_of_fork_is_not_rank_0(jobs):
    script = """
        from omnidist.compat.mpi import MPI
        from omnidist.system.clock import RunningTime
        try:
            if fork(2):
                sys.exit()
            shutdown()
            omnidist.runtime.process.process.joined_as = None  # as if it had never joined
            time.sleep(0.5 * get_rank())
            RunningTime.seconds = lambda _: 100_000.0
            MPI.Init()
        finally:
            report(MPI.COMM_WORLD.rank)
    """
    result = jobs.run(script)
    assert (result.status, result.reports) == (0, [-1, 0, 1]), result


def test_a_poll_raises_if_it_is_for_a_rank_that_has_failed(jobs):
    """The ranks have no supervisor, as under srun, so only the error can end the job."""
    script = """
        from omnidist.compat.mpi import MPI
        comm = MPI.COMM_WORLD
        comm.Barrier()
        if comm.rank == 1:
            raise KeyError("lost")
        own, posted = comm.irecv(source=0), comm.irecv(source=1)
        for poll in comm.iprobe, posted.Test, lambda: MPI.Request.Testsome([own, posted]):
            try:
                while not poll():
                    time.sleep(0.01)
            except PeerLostError as error:
                report(str(error).partition(",")[0])
        report([own.Test(), comm.iprobe(0)])
    """
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, jobs.write(script)]
    ranks = [jobs.start(command, job | {"RANK": rank}) for rank in "01"]
    assert ranks[1].finish().status == 1
    assert ranks[0].finish().succeeded() == [
        *["rank 1 has failed with KeyError"] * 3,
        [False, False],
    ]


def a_cancelled_send_still_arrives():
    request = WORLD.Isend(ramp(5000, 1), 1 - WORLD.rank)
    request.Cancel()
    assert request.Wait(status := MPI.Status()) and not status.cancelled
    WORLD.Recv(room := blank(5000))
    assert (room == ramp(5000, 1)).all()


def no_isend_waits_and_irecv_has_no_limit():
    if WORLD.rank == 0:
        data = np.ones(1_000_000)
        sent = [WORLD.Isend(data, 1, 1) for _ in range(10)]
        WORLD.send("small", 1, 2)
        WORLD.Barrier()
        WORLD.send(data, 1, 3)
        return MPI.Request.Waitall(sent)
    WORLD.Barrier()
    assert WORLD.recv(tag=2) == "small"
    assert WORLD.irecv(tag=3).wait().sum() == 1_000_000
    room = np.zeros(1_000_000)
    for _ in range(10):
        room[-1] = 0
        WORLD.Recv(room, 0, 1)
        assert room[-1] == 1


def comm_world_ignores_the_current_group():
    with od.split(get_rank()):
        assert (od.world_size(), WORLD.size, WORLD.allreduce(1)) == (1, 2, 2)
        assert WORLD.sendrecv(WORLD.rank, 1 - WORLD.rank) == 1 - WORLD.rank
        assert WORLD.Dup().allgather(WORLD.rank) == [0, 1]


def mpi_and_omnidist_messages_stay_apart():
    peer = 1 - WORLD.rank
    od.send("omnidist's", peer)
    assert WORLD.sendrecv("MPI's", peer) == "MPI's" and not WORLD.iprobe()
    WORLD.Barrier()
    WORLD.send("MPI's", peer)
    WORLD.probe()
    assert od.recv().value == "omnidist's" and od.recv(timeout=0) is None
    assert WORLD.recv() == "MPI's"


def receives_make_progress_in_omnidists_waits():
    for wait in (
        od.barrier,
        partial(od.dist_sum, torch.ones(3)),
        own(od.recv, partial(od.send, 1, 0)),
    ):
        posted = WORLD.irecv() if WORLD.rank == 0 else WORLD.issend("taken", 0)
        if WORLD.rank == 1:
            posted.wait()
        wait()
        assert posted.wait() == own("taken", None)


def a_profile_counts_its_collectives():
    with od.profile() as result:
        WORLD.Allreduce(MPI.IN_PLACE, total := np.ones(4))
        assert WORLD.bcast(WORLD.rank) == 0 and WORLD.sendrecv(1, 1 - WORLD.rank) == 1
        WORLD.bcast(None)
    calls = {(row.rank, row.name): row.calls for row in result.rows}
    assert total.tolist() == [2] * 4 and (calls[0, "Allreduce"], calls[1, "bcast"]) == (1, 2)


def threads_have_their_own_tags_and_communicators():
    peer, comms = 1 - WORLD.rank, [WORLD.Dup() for _ in range(3)]

    def work(tag):
        for step in range(20):
            posted = WORLD.irecv(source=peer, tag=tag)
            WORLD.ssend((tag, step), peer, tag)
            WORLD.send(-step, peer, tag)
            assert (WORLD.recv(tag=tag), posted.wait()) == (-step, (tag, step))
            assert comms[tag].allreduce(tag + step) == 2 * (tag + step)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


def overlapping_buffers_give_what_separate_ones_would():
    rank = WORLD.rank
    values = np.arange(4.0) + 10 * rank
    WORLD.Alltoall(values, values)
    assert values.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
    values = np.arange(4.0) + 10 * rank
    WORLD.Allgather(values[:2], values)
    assert values.tolist() == [0, 1, 10, 11]
    WORLD.Allreduce(values[:3], values[1:])
    assert values.tolist() == [0, 0, 2, 20]


def dup_keeps_the_subclass():
    class Team(MPI.Intracomm):
        def __init__(self, comm):
            self.name = "team"

    copied = Team(WORLD).Dup()
    assert type(copied) is Team and copied.allreduce(1) == 2
    assert copied.Get_group() == WORLD.Get_group() != WORLD.Get_group().Incl([1, 0])
    copied.Free()
    assert copy.deepcopy(copied) == MPI.COMM_NULL


def receives_are_matched_in_any_order_of_tags():
    requests = [WORLD.irecv(source=1 - WORLD.rank, tag=tag) for tag in range(3000)]
    for tag in reversed(range(3000)):
        WORLD.send(-tag, 1 - WORLD.rank, tag)
    assert MPI.Request.waitall(requests) == [-tag for tag in range(3000)]


ON_TWO_RANKS = [
    overlapping_buffers_give_what_separate_ones_would,
    dup_keeps_the_subclass,
    receives_are_matched_in_any_order_of_tags,
    a_cancelled_send_still_arrives,
    no_isend_waits_and_irecv_has_no_limit,
    comm_world_ignores_the_current_group,
    mpi_and_omnidist_messages_stay_apart,
    receives_make_progress_in_omnidists_waits,
    a_profile_counts_its_collectives,
    threads_have_their_own_tags_and_communicators,
]


def test_messages_requests_and_communicators_on_two_ranks(any_pair):
    """The cases share one task, since a pool creates a new group after each task with messages."""

    def run():
        for case in ON_TWO_RANKS:
            case()
            WORLD.Barrier()

    any_pair.run(run)


@pytest.mark.slow
def test_in_a_compiled_function_mpi_calls_are_graph_breaks(recwarn):
    def step(x):
        total = torch.empty_like(x)
        WORLD.Allreduce(x * 2, total)
        return WORLD.sendrecv(total + WORLD.size, 0) + WORLD.allreduce(x)

    compiled = torch.compile(step, backend="eager")
    assert [compiled(torch.tensor([n])).item() for n in (1.0, 2.0)] == [4, 7]
    assert not [str(each.message) for each in recwarn if "omnidist" in str(each.message)]


@pytest.mark.parametrize(
    ("owner", "name", "full_name"),
    [
        (MPI.Win, "Put", "MPI.Win.Put"),
        (MPI, "File", "MPI.File"),
        (WORLD, "Spawn", "MPI.Intracomm.Spawn"),
        (WORLD, "Iallreduce", "MPI.Intracomm.Iallreduce"),
        (MPI.Comm, "Get_parent", "MPI.Comm.Get_parent"),
        (MPI.DOUBLE, "Create_vector", "MPI.Datatype.Create_vector"),
        (MPI.Request(), "Start", "MPI.Request.Start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_name_that_the_shim_lacks_says_so(owner, name, full_name):
    assert not hasattr(owner, name)
    with pytest.raises(AttributeError, match=f"omnidist's mpi4py shim has no {full_name}\\."):
        getattr(owner, name)


def test_constants_and_errors_survive_pickling_and_copying():
    constants = [getattr(MPI, name) for name in dir(MPI) if name.isupper() and name[0] != "_"]
    assert len(constants) > 80
    for constant in constants:
        for twin in pickle.loads(pickle.dumps(constant)), copy.deepcopy(constant):
            assert twin == constant and (twin is constant or type(twin) is int)
    assert b"omnidist.compat.mpi.MPI" in pickle.dumps(MPI.SUM)
    with pytest.raises(MPI.Exception) as caught:
        WORLD.send(1, 5)
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (type(twin), twin.error_class, str(twin)) == (
        MPI.Exception,
        MPI.ERR_RANK,
        str(caught.value),
    )
    for handle in WORLD.group, MPI.Op.Create(max), MPI.COMM_SELF.Dup():
        with pytest.raises(ValueError, match="cannot be pickled"):
            pickle.dumps(handle)


def test_rc_takes_mpi4pys_options_and_no_others(monkeypatch):
    monkeypatch.setattr(mpi.rc, "threads", True)
    mpi.rc(threads=False)
    assert mpi.rc.threads is False
    with pytest.raises(TypeError, match="no option 'thread'"):
        mpi.rc(thread=False)


def test_variables_override_rc_and_a_wrong_one_is_named(monkeypatch):
    rc = type(mpi.rc)()
    values = {"INITIALIZE": " False", "THREAD_LEVEL": "Single", "IRECV_BUFSZ": "64", "THREADS": "?"}
    for name, value in (values | {"FINALIZE": "1"}).items():
        monkeypatch.setenv(f"MPI4PY_RC_{name}", value)
    with mock.patch.object(mpi, "warn") as warn:
        rc.read_environment()
    found = rc.initialize, rc.thread_level, rc.irecv_bufsz, rc.threads, rc.finalize
    assert found == (False, "single", 64, True, True)
    assert "MPI4PY_RC_THREADS must be true or false" in warn.call_args.args[0]


def test_a_window_over_several_hosts_is_refused_on_all_ranks(pools):
    def run():
        error = error_of(MPI.Exception, MPI.Win.Allocate_shared, 8, 1, None, WORLD)
        return error, WORLD.allreduce(1)

    for error, total in pools(3, "shm+gloo").run(run):
        assert "Split_type" in error and total == 3


def test_bad_ranges_and_windows_are_refused():
    for steps in (0, 0, 0), (1, 0, 1):
        assert "do not lead" in error_of(MPI.Exception, WORLD.Get_group().Range_incl, [steps])
    assert "disp_unit" in error_of(MPI.Exception, MPI.Win.Allocate_shared, 8, 0)
    (window := MPI.Win.Allocate_shared(8)).Free()
    for method in window.Lock_all, window.Unlock_all, window.Sync, window.Fence:
        assert "freed" in error_of(MPI.Exception, method)


@pytest.mark.parametrize("is_blocking", [True, False])
def test_the_error_of_a_truncated_message_does_not_hold_the_buffer(any_pair, is_blocking):
    def run():
        WORLD.Send(b"too long", WORLD.rank)
        buffer = bytearray(2)
        with pytest.raises(MPI.Exception, match="truncated") as caught:
            WORLD.Recv(buffer) if is_blocking else MPI.Request.Waitall([WORLD.Irecv(buffer)])
        buffer.clear()  # raises BufferError while the buffer is exported
        return caught.value.error_class

    assert any_pair.run(run) == [MPI.ERR_TRUNCATE] * 2


def test_a_truncated_message_is_an_error_for_each_handle_of_its_request(any_pair):
    @any_pair.run
    def _():
        WORLD.send("too long", WORLD.rank)
        request = WORLD.Irecv(bytearray(2))
        for handle in request, MPI.Request(request):
            with pytest.raises(MPI.Exception, match="truncated"):
                handle.wait()


def test_a_long_send_does_not_let_a_newer_message_overtake_an_older_one(pools, tmp_path):
    def run():
        rank, sent = WORLD.rank, tmp_path / "sent"
        if rank == 0:
            request = WORLD.irecv(source=MPI.ANY_SOURCE, tag=5)
        WORLD.Barrier()
        if rank == 1:
            WORLD.send("unexpected", 0, 9)
            WORLD.send("older", 0, 5)
            WORLD.send(None, 2)
            WORLD.Recv(bytearray(1 << 20), 0)
        elif rank == 2:
            WORLD.recv(source=1)
            WORLD.send("newer", 0, 5)
            sent.touch()
        else:
            while not sent.exists():  # Any call would take the messages in.
                time.sleep(0.01)
            WORLD.Bsend(bytes(1 << 20), 1)
            return request.wait(), WORLD.recv(tag=5), WORLD.recv(tag=9)

    assert pools(3, "shm").run(run)[0] == ("older", "newer", "unexpected")


def test_the_object_given_to_recv_by_mistake_is_pointed_out():
    WORLD.send("text", 0)
    with pytest.warns(UserWarning, match="buf") as said:
        assert WORLD.recv(0) == "text"
    assert said[0].filename == __file__
