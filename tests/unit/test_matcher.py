"""The C extension's matcher, and its Python counterpart, against a plain list of envelopes."""

import runpy
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnidist import native
from omnidist.transport.p2p import matcher

with mock.patch.object(native, "extension", None):
    IN_PYTHON = runpy.run_path(matcher.__file__)

number, pattern = st.integers(0, 2), st.none() | st.integers(0, 2)
steps = st.one_of(
    st.tuples(st.just("arrive"), number, number),
    st.tuples(st.just("post"), pattern, pattern),
    st.tuples(st.sampled_from(["cancel", "put_back"]), st.integers(0, 9), st.none()),
)


class Model:
    """MPI's rule: the first receive that was posted gets the oldest envelope that it matches."""

    def __init__(self):
        self.waiting, self.posted, self.got = [], {}, {}

    def match(self):
        for index, key in list(self.posted.items()):
            for envelope in self.waiting:
                if all(want in (None, has) for want, has in zip(key, envelope, strict=False)):
                    self.got[index] = envelope
                    self.waiting.remove(envelope)
                    del self.posted[index]
                    break


@pytest.mark.parametrize("names", [vars(matcher), IN_PYTHON], ids=["C", "Python"])
@settings(max_examples=300)
@given(st.lists(steps, max_size=25))
def test_receives_and_envelopes_are_matched_as_in_mpi(names, program):
    router, model, requests = names["Matcher"](5), Model(), []
    router.open_ids.add(7)
    for serial, (step, first, second) in enumerate(program):
        if step == "arrive":
            router.deliver(first, 7, second, 0, 0, [bytearray([serial])])
            model.waiting.append((first, second, serial))
        elif step == "post":
            model.posted[len(requests)] = first, second
            requests.append(names["Request"](7, first, second))
            router.post(requests[-1])
        elif first < len(requests):
            getattr(router, step)(requests[first])
            model.posted.pop(first, None)
            if step == "put_back" and first in model.got:
                model.waiting.insert(0, model.got.pop(first))
        model.match()
        done = {at: r for at, r in enumerate(requests) if r.is_done and not r.is_cancelled}
        assert {at: (r.source, r.tag, r.buffers[0][0]) for at, r in done.items()} == model.got
        oldest = model.waiting and (*model.waiting[0][:2], 1)
        assert router.find(7, None, None) == (oldest or None)
    router.open_ids.clear()
    router.drop_unread(7)
    router.deliver(1, 8, 0, 0, 0, [])
    assert router.dropped == len(model.waiting) + 1


def test_a_later_receive_cannot_take_an_envelope_that_is_being_delivered():
    """Another thread posts a receive as soon as the delivering one has released the lock."""
    router = IN_PYTHON["Matcher"](5)
    router.open_ids.add(7)
    first, second = (IN_PYTHON["Request"](7, 1, 0) for _ in range(2))
    router.post(first)
    real_lock, router._lock = router._lock, mock.MagicMock()

    def post_second(*_):
        router._lock = real_lock
        router.post(second)

    router._lock.__exit__.side_effect = post_second
    for serial in range(2):
        router.deliver(1, 7, 0, 0, 0, [bytearray([serial])])
    assert (first.buffers, second.buffers) == ([b"\0"], [b"\1"])
