"""Parks tensors on the host, and brings them back whenever any code reads or writes them.

A parked tensor keeps its identity, shape, dtype and device, but has no data. Its class is changed to one whose
`__torch_function__` fetches it first, as a page fault would. So loading, merging, saving and the user's own code need
no hook to be right. Compiled extensions and a few of torch's constructors bypass that, and get an error. The patches
fetch before those of upstream.

A tensor never leaves while a view, an alias or an autograd graph holds it. A running method holds no alias by itself,
so `__torch_function__` takes one. That is why a tensor keeps the changed class from its first departure on, even while
it is not watched. That departure waits out a grace period, for other threads' calls that found the plain class.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatron_memfix.runtime import grace_period, host_copy, host_ledger, stats, torch_compat
from megatron_memfix.runtime.host_copy import HostCopy, SharedCopy
from megatron_memfix.runtime.session import session
from megatron_memfix.runtime.torch_compat import Need, as_plain_tensors

NEEDS = Need.USE_COUNTS, Need.REAL_TENSORS, Need.PINNED_CACHE
ATTRIBUTE = "_memfix_block"
BYPASSED = (
    "megatron-memfix: this tensor waits on the host, since the card lacks room for it, and this call cannot fetch it. "
    "Pass `tensor.data` in its place."
)
BUSY_THREAD = "each first move waits for the thread {}, which is always at one instruction: put a sleep in its loop"
# These methods need no values, and neither does any property but the next ones.
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "requires_grad_", "register_hook", "_has_compatible_shallow_copy_type"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
}
_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
# These return the tensor itself if it needs no change.
_CONVERSIONS = {"to", "cuda", "bfloat16", "half", "float"}
# Any other function may write, or give a view to write through. Collectives and fused kernels move no version counter.
_READERS = {"linear", "embedding", "matmul", "mm", "addmm", "clone", *_CONVERSIONS}
# Code that tells tensors apart by address must not see one twice, so these keep a tensor on the device.
_ADDRESSES = {"data_ptr", "untyped_storage", "storage", "__cuda_array_interface__"}
_LOCK = threading.RLock()


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    """Keep other threads from reading or moving tensors. One that logs a weight waits here with its handler's lock."""
    with stats.deferred_warnings(), _LOCK:
        yield


@contextlib.contextmanager
def _moving() -> Iterator[None]:
    """Lock, and work on real tensors. A fake or a wrapped one would otherwise take the place of a weight's values."""
    with _locked(), torch_compat.untransformed():
        yield


@dataclass
class _State:
    # Each direction has its own stream, so that one chunk can arrive while another leaves.
    inbound: torch.cuda.Stream = field(default_factory=lambda: torch.cuda.Stream())
    outbound: torch.cuda.Stream = field(default_factory=lambda: torch.cuda.Stream())
    trainer: int = field(default_factory=threading.get_ident)  # the thread that first moves anything
    holder: int | None = None  # the thread that is in `held_still`
    addressed: list[Tensor] = field(default_factory=list)  # aliases of the tensors whose addresses have been taken


class Block:
    """Tensors that move together. It is *watched* while the host's copy may be current, and may then be away.

    Its device memory belongs to the default stream, which waits for a copy before it reads that memory or frees it.
    """

    def __init__(self, patch: str, tensors: Callable[[], Iterable[Tensor]], sharers: int = 1) -> None:
        self.patch, self.tensors, self.sharers = patch, tensors, sharers
        self.before_fault: Callable[[Sequence[Block]], None] = lambda blocks: None
        self.size, self.is_away, self.is_blank = 0, False, False
        self.copy: HostCopy | None = None
        self._watched: dict[Tensor, int] = {}  # with their places in the copy
        self._versions: list[int] = []
        self._copied: torch.cuda.Event | None = None
        self._is_pending = False  # No stream has waited for the latest copy yet.
        self.measure()

    def __reduce__(self) -> tuple:
        return type(None), ()  # A tensor that was given a parked one's attributes is not parked.

    def measure(self) -> None:
        """Count its tensors again, after some have been made or given to others."""
        if not self._watched:
            self.size = sum(each.nbytes for each in self._members())
            if not self.size:
                self._release_copy()

    def mark_blank(self) -> bool:
        """Let it leave without a copy, if torch has not seen anything written to it. Return whether that is so."""
        self.is_blank = not any(each._version for each in self._members())
        return self.is_blank

    @_moving()
    def start_leaving(self) -> bool:
        """Start making the host's copy current, and return whether it will be. Raise HostFull if there is no room."""
        with as_plain_tensors():
            if self.is_away or (self._watched and self._versions == [each._version for each in self._watched]):
                return True
            self.forget()
            tensors = self._members()
            self._change_class(tensors)
            if not tensors or not all(map(torch_compat.is_unshared, tensors)):
                return False
            if not self.is_blank:
                self._write_back(tensors)
            self.size = sum(each.nbytes for each in tensors)
            self._watched = {each: place for place, each in enumerate(tensors)}
            self._versions = [each._version for each in tensors]
        for each in tensors:
            self.watch(each)
        return True

    @_moving()
    def leave(self) -> bool:
        """Free its device memory, and return whether that could be done. Raise HostFull as `start_leaving` does."""
        if not self.is_away and self.start_leaving():
            with as_plain_tensors(), torch.inference_mode(False):
                if all(map(torch_compat.is_unshared, self._watched)):
                    self._wait()
                    _join_default_stream()
                    nothing = {dtype: _placeholder(dtype) for dtype in {each.dtype for each in self._watched}}
                    for each in self._watched:
                        each.data = nothing[each.dtype].expand(each.shape)
                    self.is_away = True
        return self.is_away

    @_moving()
    def start_returning(self) -> None:
        if not self.is_away:
            return
        with as_plain_tensors(), torch.inference_mode(False):
            with torch.cuda.stream(_join_default_stream()):
                fresh = [torch.empty(each.shape, dtype=each.dtype, device=each.device) for each in self._watched]
            if self.copy is not None:
                self._start_copies(session.state(_State).inbound, fresh, self.copy.tensors)
            for each, data in zip(self._watched, fresh, strict=True):
                each.data = data
        self.is_away = False

    @_moving()
    def fetch(self) -> None:
        """Have its values on the device, as far as the current stream can tell."""
        self.start_returning()
        self._wait()

    @_moving()
    def forget(self) -> None:
        """Fetch it and stop watching it, since it may change unseen. Its next departure writes it back."""
        self.fetch()
        for each in self._watched:
            vars(each).pop(ATTRIBUTE, None)
            self.is_blank = False
        self._watched = {}

    def watch(self, tensor: Tensor) -> None:
        """Have the tensor's calls fetch it, if it is one of those that move."""
        if tensor in self._watched:
            vars(tensor)[ATTRIBUTE] = self

    def drop_stale_copy(self) -> None:
        """Let go of a shared copy that may be out of date, so that a node does not hold several versions of it."""
        if self.sharers > 1 and not self._watched:
            self._release_copy()

    def close(self) -> None:
        """Fetch it, and give its place on the host back."""
        self.forget()
        release(self._members())
        self._release_copy()

    def on_host(self, tensor: Tensor) -> Tensor:
        """Return the host's copy of one of its tensors, or the tensor itself if that copy is not current."""
        place = self._watched[tensor]
        with as_plain_tensors():
            if self.copy is None or tensor._version != self._versions[place]:
                return tensor
        if self._copied is not None:
            self._copied.synchronize()
        return self.copy.for_checkpoint(place)

    def _members(self) -> list[Tensor]:
        device = torch.empty(0, device=torch.cuda.current_device()).device
        with as_plain_tensors():
            return [
                each
                for each in dict.fromkeys(found for found in self.tensors() if _plain_class(found) in _WATCHING)
                if not block_of(each)
                and not each.is_inference()
                and each.device == device
                and 0 < each.nbytes == each.untyped_storage().nbytes()
                and each.is_contiguous()
            ]

    def _change_class(self, tensors: list[Tensor]) -> None:
        """Give these tensors the changed class, and wait for the calls that found the plain one."""
        if plain := [each for each in tensors if type(each) in _WATCHING]:
            for each in plain:
                each.__class__ = _WATCHING[type(each)]
            for name in grace_period.wait():
                stats.warn_once(self.patch, BUSY_THREAD.format(name))

    def _write_back(self, tensors: list[Tensor]) -> None:
        if self.sharers > 1 and (store := host_ledger.store()) is not None:
            if not (isinstance(self.copy, SharedCopy) and self.copy.holds(tensors)):
                self._release_copy()
                self.copy = SharedCopy.of(self.patch, tensors, self.sharers, store)
            return
        if self.copy is None or not self.copy.is_like(tensors):
            self._release_copy()
            host_copy.claim(host_copy.offsets(tensors)[-1], self.sharers)
            self.copy = HostCopy(self.patch, tensors, self.sharers)
        _join_default_stream()
        self._start_copies(session.state(_State).outbound, self.copy.tensors, [each.detach() for each in tensors])

    def _release_copy(self) -> None:
        if self.copy is not None:
            self.copy.release()
        self.copy = None

    def _start_copies(self, stream: torch.cuda.Stream, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied, self._is_pending = stream.record_event(), True

    def _wait(self) -> None:
        if self._is_pending and self._copied is not None:
            for stream in {torch.cuda.default_stream(), torch.cuda.current_stream()}:
                stream.wait_event(self._copied)
        self._is_pending = False


def block_of(tensor: object) -> Block | None:
    """Return the block that watches this tensor, if any does."""
    return vars(tensor).get(ATTRIBUTE) if isinstance(tensor, _Watching) else None


def on_host(tensor: Tensor) -> Tensor:
    """Return the host's copy of a tensor if it has a current one, or else the tensor."""
    block = block_of(tensor)
    return tensor if block is None else block.on_host(tensor)


def fetch(tensors: Iterable[object]) -> list[Block]:
    """Bring these tensors to the device, and return the blocks that watch them."""
    watched: list[Any] = [each for each in tensors if block_of(each)]
    if not watched:
        return []
    blocks = list(dict.fromkeys(filter(None, map(block_of, watched))))
    with torch.cuda.device_of(watched[0]):  # A new thread's device is 0 on every rank.
        if away := next((block for block in blocks if block.is_away), None):
            away.before_fault(blocks)
        for block in blocks:
            block.fetch()
    return blocks


def release(tensors: Iterable[Tensor]) -> None:
    """Give their plain class back to tensors that will not move again. Watched ones keep the changed class."""
    for each in tensors:
        if type(each) in _PLAIN and not block_of(each):
            each.__class__ = _plain_class(each)


@contextlib.contextmanager
def read_by_extension(tensors: Iterable[object]) -> Iterator[None]:
    """Fetch these tensors, and let the calls of code that only reads them pass. Other threads' calls wait."""
    with _locked():
        watched: dict[Any, Block] = {each: block for each in tensors if (block := block_of(each))}
        fetch(watched)
        for each in watched:
            del vars(each)[ATTRIBUTE]
        addressed = session.state(_State).addressed
        earlier = len(addressed)
        try:
            yield
        finally:
            del addressed[earlier:]  # A kernel needs an address only for its launch.
            for each, block in watched.items():
                block.watch(each)


def forget_addresses() -> None:
    """Let the tensors whose addresses have been taken leave again."""
    session.state(_State).addressed.clear()


@contextlib.contextmanager
def held_still() -> Iterator[None]:
    """Turn `tensor.data = tensor.data.to(...)` into a departure, for code that offloads tensors by itself."""
    state = session.state(_State)
    outer, state.holder = state.holder, threading.get_ident()
    try:
        yield
    finally:
        state.holder = outer


class _Watching:
    """What the class of a watched tensor adds."""

    @classmethod
    @torch.compiler.disable  # A graph would hold the tensor itself, and not fetch it.
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if is_property := name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        with as_plain_tensors():
            is_type_name = name == "type" and len(args) + len(kwargs) == 1
            if name in _METADATA or is_type_name or (is_property and name not in _PROPERTIES_WITH_VALUES):
                return function(*args, **kwargs)
            if args and _changes_nothing(name, function, args, kwargs):
                return args[0]
            with _moving():
                tensors: list[Any] = [each for each in tree_leaves((args, kwargs)) if isinstance(each, _Watching)]
                for block in fetch(tensors):
                    if name not in _READERS or "out" in kwargs:
                        block.forget()
                aliases = [each.detach() for each in tensors]  # These keep them on the device during the call.
                if name in _ADDRESSES:
                    session.state(_State).addressed += aliases
                _share_with_own_stream(aliases)
            if not (others := tuple(each for each in types if each is not Tensor and each not in _PLAIN)):
                return function(*args, **kwargs)
        return others[0].__torch_function__(function, others, args, kwargs)  # as if these tensors were plain

    def __deepcopy__(self, memo: dict) -> Any:
        alias, original = _plain_alias(self), cast(Tensor, self)
        if not isinstance(original, nn.Parameter):  # A parameter's copy gets no gradient.
            alias.grad = original.grad
        return deepcopy(alias, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_alias(self).__reduce_ex__(protocol)


class WatchedTensor(_Watching, Tensor):
    pass


class WatchedParameter(_Watching, nn.Parameter):
    pass


_WATCHING: dict[type, Any] = {Tensor: WatchedTensor, nn.Parameter: WatchedParameter}
_PLAIN: dict[type, Any] = {watching: plain for plain, watching in _WATCHING.items()}


def _changes_nothing(name: str, function: Any, args: tuple, kwargs: dict) -> bool:
    """Return whether a call would give its first argument back as it is, as each one in `module.cuda()` does."""
    tensor, block = args[0], block_of(args[0])
    if block is None:
        return False
    if name in ("data", "copy_") and len(args) > 1:
        return args[1] is tensor
    if name in ("data", "to") and session.state(_State).holder == threading.get_ident():
        with contextlib.suppress(host_ledger.HostFull):
            return block.leave()
    empty = tensor.new_empty(0) if name in _CONVERSIONS and "memory_format" not in kwargs else None
    return empty is not None and function(empty, *args[1:], **kwargs) is empty


def _plain_class(tensor: object) -> Any:
    return _PLAIN.get(type(tensor), type(tensor))


def _share_with_own_stream(tensors: list[Tensor]) -> None:
    """Have another thread's own stream wait for their values, and keep their memory until it has read them."""
    state = session.state(_State)
    if threading.get_ident() == state.trainer or torch_compat.is_in_backward():  # Autograd works for the trainer.
        return
    for each in tensors:
        if each.is_cuda and (own := torch.cuda.current_stream(each.device)) != torch.cuda.default_stream(each.device):
            own.wait_stream(state.inbound)
            each.record_stream(own)


@_moving()
def _plain_alias(tensor: Any) -> Any:
    """Fetch a tensor, and return an alias with its attributes, in its plain class."""
    for block in fetch([tensor]):
        block.forget()
    alias = tensor.data
    alias.__class__ = _plain_class(tensor)
    vars(alias).update(vars(tensor))
    return alias.requires_grad_(tensor.requires_grad)


def _placeholder(dtype: torch.dtype) -> Tensor:
    """Return one element on the device, whose every read or write raises."""
    element = torch.empty((), dtype=dtype, device=torch.cuda.current_device())
    torch_compat.forbid_access(element, BYPASSED)
    return element


def _join_default_stream() -> torch.cuda.Stream:
    """Return the default stream, which now follows all that the current one has been given."""
    default, current = torch.cuda.default_stream(), torch.cuda.current_stream()
    if current != default:
        default.wait_stream(current)
    return default
