"""Defines `Request`, which waits for or tests non-blocking sends and receives."""

from collections.abc import Sequence
from typing import Any

from omnidist.compat.mpi.constants import ERR_REQUEST, UNDEFINED
from omnidist.compat.mpi.handles import Handle, MPIError, lacks
from omnidist.compat.mpi.p2p import SENT, fill_status, result_of, senders_of, wait_for
from omnidist.compat.mpi.session import check_current
from omnidist.compat.mpi.status import Status
from omnidist.transport.p2p.matcher import Request as Transfer

Requests = Sequence["Request"]
Statuses = list[Status] | None


@lacks(*(f"{verb}_status_{form}" for verb in ("Get", "get") for form in ("all", "any", "some")))
@lacks("Start", "Startall")
class Request(Handle):
    """A non-blocking send or receive. Once completed, it is falsy and equal to REQUEST_NULL.

    The lower-case methods also return the object that was received, or else None.
    """

    _transfer: Transfer | None = None
    _can_cancel = True

    def __init__(self, request: "Request | None" = None):
        if request is not None:
            self._transfer, self._can_cancel = request._transfer, request._can_cancel

    def Wait(self, status: Status | None = None) -> bool:
        return _complete_one(self, "Wait", status, False)[0]

    def wait(self, status: Status | None = None) -> Any:
        return _complete_one(self, "wait", status, True)[1]

    def Test(self, status: Status | None = None) -> bool:
        return _complete_one(self, None, status, False)[0]

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return _complete_one(self, None, status, True)

    def Get_status(self, status: Status | None = None) -> bool:
        """Return whether the request is done. Unlike `Test`, this leaves the request active."""
        if (is_done := wait_for(self._transfer, None)) and status is not None:
            fill_status(self._transfer or SENT, status)
        return is_done

    def Cancel(self) -> None:
        """Cancel a receive that no message has matched yet. You must still wait on the request.

        A send stays sent. Unless it is synchronous, its request no longer waits for the receive.
        """
        if not (transfer := self._active_transfer()).is_done and self._can_cancel:
            transfer.owner.router.cancel(transfer)

    def Free(self) -> None:
        """Release the request. Its send or receive continues."""
        self._active_transfer()
        self._transfer = None

    def free(self) -> None:
        self._transfer = None

    get_status, cancel = Get_status, Cancel

    @classmethod
    def Waitany(cls, requests: Requests, status: Status | None = None) -> int:
        return _complete_any(requests, "Waitany", status, False)[0]

    @classmethod
    def waitany(cls, requests: Requests, status: Status | None = None) -> tuple[int, Any]:
        return _complete_any(requests, "waitany", status, True)[::2]

    @classmethod
    def Testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool]:
        return _complete_any(requests, None, status, False)[:2]

    @classmethod
    def testany(cls, requests: Requests, status: Status | None = None) -> tuple[int, bool, Any]:
        return _complete_any(requests, None, status, True)

    @classmethod
    def Waitall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _complete_all(requests, "Waitall", statuses, False)[0]

    @classmethod
    def waitall(cls, requests: Requests, statuses: Statuses = None) -> Any:
        return _complete_all(requests, "waitall", statuses, True)[1]

    @classmethod
    def Testall(cls, requests: Requests, statuses: Statuses = None) -> bool:
        return _complete_all(requests, None, statuses, False)[0]

    @classmethod
    def testall(cls, requests: Requests, statuses: Statuses = None) -> tuple[bool, Any]:
        return _complete_all(requests, None, statuses, True)

    @classmethod
    def Waitsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _complete_some(requests, "Waitsome", statuses, False)[0]

    @classmethod
    def waitsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _complete_some(requests, "waitsome", statuses, True)

    @classmethod
    def Testsome(cls, requests: Requests, statuses: Statuses = None) -> list[int] | None:
        return _complete_some(requests, None, statuses, False)[0]

    @classmethod
    def testsome(cls, requests: Requests, statuses: Statuses = None) -> tuple[Any, Any]:
        return _complete_some(requests, None, statuses, True)

    def _active_transfer(self) -> Transfer:
        if not self._transfer:
            raise MPIError(ERR_REQUEST, "the request is REQUEST_NULL, or has been completed")
        return self._transfer

    def __bool__(self) -> bool:
        return self._transfer is not None

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Request) and not (self or other))

    __hash__ = object.__hash__


_new = object.__new__  # quicker than calling the class
REQUEST_NULL = Request()
REQUEST_NULL._constant = "REQUEST_NULL"


def request_for(transfer: Transfer, can_cancel: bool = True) -> Request:
    request = _new(Request)
    request._transfer, request._can_cancel = transfer, can_cancel
    return request


# In the functions below, `call` is the name of a blocking call, or None to test without waiting.


def _done_indices(requests: Requests, call: str | None) -> list[int]:
    """Return the indices of the active requests that are done. At least one must be active."""
    transfers = {at: each for at, request in enumerate(requests) if (each := request._transfer)}

    def find_done() -> list[int] | None:
        session.router.make_progress()
        return [at for at, each in transfers.items() if each.is_done] or None

    if not (pending := [each for each in transfers.values() if not each.is_done]):
        return list(transfers)
    check_current(session := pending[0].owner.session)
    senders = {rank for each in pending for rank in senders_of(each)}
    return find_done() or session.wait(call, find_done, senders) or []


def _take_result(request: Request, status: Status | None, unpickle: bool) -> Any:
    transfer, request._transfer = request._transfer or SENT, None
    return result_of(transfer, status, unpickle) if transfer.buffers or status is not None else None


def _take_results(requests: Requests, statuses: Statuses, unpickle: bool) -> list[Any]:
    if statuses is None:
        return [_take_result(request, None, unpickle) for request in requests]
    filled = [*statuses, *(Status() for _ in requests[len(statuses) :])]
    if isinstance(statuses, list):
        statuses[:] = filled
    return [_take_result(*pair, unpickle) for pair in zip(requests, filled, strict=False)]


def _complete_one(
    request: Request, call: str | None, status: Any, unpickle: bool
) -> tuple[bool, Any]:
    if wait_for(request._transfer, call):
        return True, _take_result(request, status, unpickle)
    return False, None


def _complete_any(
    requests: Requests, call: str | None, status: Any, unpickle: bool
) -> tuple[int, bool, Any]:
    if not any(requests):
        return UNDEFINED, True, _take_result(REQUEST_NULL, status, unpickle)
    if done := _done_indices(requests, call):
        return done[0], True, _take_result(requests[done[0]], status, unpickle)
    return UNDEFINED, False, None


def _complete_all(
    requests: Requests, call: str | None, statuses: Any, unpickle: bool
) -> tuple[bool, Any]:
    has_results = unpickle or statuses is not None
    for request in requests:
        if transfer := request._transfer:
            if not (transfer.is_done or wait_for(transfer, call)):
                return False, None
            has_results = has_results or transfer.buffers
    if has_results:
        return True, _take_results(requests, statuses, unpickle)
    for request in requests:
        request._transfer = None
    return True, None


def _complete_some(
    requests: Requests, call: str | None, statuses: Any, unpickle: bool
) -> tuple[list[int] | None, Any]:
    if not any(requests):
        return None, None
    done = _done_indices(requests, call)
    return done, _take_results([requests[at] for at in done], statuses, unpickle)
