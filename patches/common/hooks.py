"""Wraps upstream's functions once their modules are imported, after checking that each is still what it was."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial, wraps
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, TypeVar

import wrapt

from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.runtime import stats, torch_compat
from megatron_memfix.runtime.session import session

Owner = TypeVar("Owner")

# Beside the patches, these own hooks. Neither can be skipped.
BUDGET, REPORT = "the budget", "the report"
HOOKED, WAITING, ABSENT = "hooked", "not imported", "not in this version"


@dataclass(frozen=True)
class Site:
    """A function of upstream's. If it no longer `takes` these arguments or `uses` these names, it has changed."""

    module: str
    target: str
    takes: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    via: str = ""  # For a generic `__call__` or `apply`: the method beside it that is checked, and names the arguments.
    optional: bool = False  # Some supported releases have the module without the target.
    only_beside: str = ""  # Releases whose module lacks this name use the target's name for something else.

    def __post_init__(self) -> None:
        if not self.takes and not self.uses:
            raise ValueError(f"{self} must be checked for more than its name: give it `takes` or `uses`")

    def __str__(self) -> str:
        return f"{self.module}.{self.target}"

    @property
    def class_name(self) -> str:
        """Return the full name of the class whose method this is."""
        return str(self).rpartition(".")[0]


class Call(Generic[Owner]):
    """One call of a hooked function. Calling it runs the stock function, and indexing it gives an argument by name."""

    __slots__ = ("_positions", "args", "instance", "kwargs", "stock")

    def __init__(
        self, stock: Callable[..., Any], instance: Owner, args: tuple, kwargs: dict[str, Any], positions: dict[str, int]
    ) -> None:
        self.stock, self.instance, self.args, self.kwargs, self._positions = stock, instance, args, kwargs, positions

    @property
    def __call__(self) -> Callable[[], Any]:
        """Call the stock function. As a property, this leaves no frame of its own in a user's traceback."""
        return partial(self.stock, *self.args, **self.kwargs)

    def replacing(self, **replaced: Any) -> "Call[Owner]":
        """Return the same call with other values for these arguments. Each keeps its position, if it had one."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in replaced.items():
            if self._is_positional(name):
                args[self._positions[name]] = value
            else:
                kwargs[name] = value
        return Call(self.stock, self.instance, tuple(args), kwargs, self._positions)

    def __getitem__(self, name: str) -> Any:
        return self.args[self._positions[name]] if self._is_positional(name) else self.kwargs[name]

    def get(self, name: str) -> Any:
        """Return an argument, or None if the caller left it out."""
        return self[name] if self._is_positional(name) else self.kwargs.get(name)

    def arguments(self, without: str) -> dict[str, Any]:
        named = dict(zip(self._positions, self.args, strict=False)) | self.kwargs
        return {name: value for name, value in named.items() if name != without}

    @property
    def further(self) -> tuple:
        """Return what the function's `*args` receives."""
        return self.args[len(self._positions) :]

    def accepts(self, name: str) -> bool:
        """Return whether this release's function has such a parameter."""
        return name in self._positions

    def _is_positional(self, name: str) -> bool:
        return self._positions.get(name, len(self.args)) < len(self.args)


Wrapper = Callable[[Call[Any]], Any]


@dataclass
class Hook:
    owner: str
    site: Site
    wrapper: Wrapper | None
    part: str = ""
    state: str = WAITING
    positions: dict[str, int] = field(default_factory=dict)
    heir: type | None = None  # the site's class, if it only inherits the method

    def apply(self, module: ModuleType) -> None:
        site = self.site
        target = _find(module, site.target)
        if self.state != WAITING or (target is None and getattr(module.__spec__, "_initializing", False)):
            return
        checked = _checked(module, site) if target else None
        if (target is None and site.optional) or (site.only_beside and not hasattr(module, site.only_beside)):
            self.state = ABSENT
        elif change := _change(site, checked):
            self.state = f"{site} {change} in this version"
            note_fault(self.owner, self.state, self.part)
        else:
            self.state, self.positions = HOOKED, _positions(checked)
            session.state(_Hooks).positions[site] = self.positions
            if self.wrapper is not None:
                path, _, name = site.target.rpartition(".")
                if path and name not in vars(_find(module, path)):
                    self.heir = _find(module, path)
                parent, name, stock = wrapt.resolve_path(module, site.target)
                setattr(parent, name, self._around(stock))

    def _around(self, stock: Any) -> Any:
        """Return what takes the site's place. A function gets a plain one, since Dynamo sees through a proxy."""
        if type(stock) is not FunctionType:
            return wrapt.FunctionWrapper(stock, lambda *call: self._prepare(*call)())

        def function(*args: Any, **kwargs: Any) -> Any:
            return self._prepare(stock, None, args, kwargs)()

        def method(*args: Any, **kwargs: Any) -> Any:
            if not args or args[0] is None or not isinstance(args[0], self.heir or object):
                return stock(*args, **kwargs)  # It was called through its class, and not on one of its instances.
            return self._prepare(MethodType(stock, args[0]), args[0], args[1:], kwargs)()

        return wraps(stock)(method if "." in self.site.target else function)

    def _prepare(self, stock: Any, instance: Any, args: tuple, kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Return the call to make. Making it here would leave one more frame in a user's traceback."""
        if self.heir is not None and instance is not None:
            # A subclass may have another base in between, and another library may wrap a base's method later.
            stock = getattr(super(self.heir, instance), self.site.target.rpartition(".")[2])
        if self.wrapper is None or not is_on(self.owner, self.part):
            return partial(stock, *args, **kwargs)
        return partial(self.wrapper, Call(stock, instance, args, kwargs, self.positions))


@dataclass
class _Hooks:
    registered: list[Hook] = field(default_factory=list)
    faults: dict[str, list[str]] = field(default_factory=dict)
    lost_parts: set[tuple[str, str]] = field(default_factory=set)
    positions: dict[Site, dict[str, int]] = field(default_factory=dict)
    only: str | None = None


def hook(owner: str, site: Site, wrapper: Wrapper | None, part: str = "") -> None:
    """Run `wrapper` in the site's place while `owner` is on. If the site has changed, the owner is skipped.

    A hook that serves only one part of its owner names that `part`. A change then turns off only the hooks of that
    part. Without a wrapper the site is only checked, for an owner that relies on another's hook there.
    """
    registered().append(Hook(owner, site, wrapper, part))
    wrapt.register_post_import_hook(registered()[-1].apply, site.module)


def wrapping(instance: Any, site: Site, wrapper: Wrapper) -> AbstractContextManager[None]:
    """Run `wrapper` in place of the site's method, on this one object and for a while. `hook` must check the site."""
    name, positions = site.target.rpartition(".")[2], session.state(_Hooks).positions[site]
    stock = getattr(instance, name)
    return override_attr(
        instance, name, lambda *args, **kwargs: wrapper(Call(stock, instance, args, kwargs, positions))
    )


def require(patch: str, *needs: torch_compat.Need, part: str = "") -> None:
    for need in needs:
        if not torch_compat.is_available(need):
            note_fault(patch, f"this torch lacks {need.value}", part)


def note_fault(owner: str, fault: str, part: str = "") -> None:
    """Switch the owner off, or only that part of it, and say why."""
    if part:
        session.state(_Hooks).lost_parts.add((owner, part))
        fault = f"it runs without {part}, since {fault}"
    else:
        session.state(_Hooks).faults.setdefault(owner, []).append(fault)
    if owner in (BUDGET, REPORT):
        stats.warn(f"{owner} will be incomplete: {fault}")
    elif owner not in session.settings.skip:
        stats.warn_once(owner, fault)


def faults(owner: str) -> list[str]:
    """Return what the owner needs of upstream or of torch, and has not found."""
    return session.state(_Hooks).faults.get(owner, [])


def is_on(owner: str, part: str = "") -> bool:
    """Return whether the owner, or this part of it, may work.

    The budget's and the report's hooks are each useful alone.
    """
    if owner in (BUDGET, REPORT):
        return True
    state = session.state(_Hooks)
    if state.only not in (None, owner):
        return False
    return not (owner in session.settings.skip or owner in state.faults or (owner, part) in state.lost_parts)


def only(patch: str) -> AbstractContextManager[None]:
    """Switch every other patch off for a while. With an empty name, all are off."""
    return override_attr(session.state(_Hooks), "only", patch)


def covers(owner: str, instance: object) -> bool:
    """Return whether the owner still knows this object's classes, for hooks whose `part` is their site's class."""
    lost = session.state(_Hooks).lost_parts
    return not lost or all((owner, f"{cls.__module__}.{cls.__name__}") not in lost for cls in type(instance).__mro__)


def registered() -> list[Hook]:
    return session.state(_Hooks).registered


def retry_waiting() -> None:
    """Try again to hook the modules that were only half imported when the plugin started."""
    for waiting in registered():
        if waiting.state == WAITING:
            wrapt.register_post_import_hook(waiting.apply, waiting.site.module)


def _find(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _checked(module: ModuleType, site: Site) -> Any:
    """Return the function whose signature counts. For a mixin's method that passes all on, it is the one behind."""
    path, _, name = site.target.rpartition(".")
    owner = _find(module, path) if path else module
    function = getattr(owner, site.via or name, None)
    if site.uses or function is None or _positions(function):
        return function
    inherited = (getattr(base, site.via or name, None) for base in getattr(owner, "__mro__", ()))
    return next((each for each in inherited if each is not None and _positions(each)), function)


def _change(site: Site, function: Any) -> str | None:
    if function is None:
        return "is missing"
    if not set(site.takes) <= inspect.signature(function).parameters.keys():
        return "takes other arguments"
    if site.uses and (unused := set(site.uses) - names_used_by(function)):
        return f"does not use {', '.join(sorted(unused))}"
    return None


def _positions(function: Any) -> dict[str, int]:
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in ("self", "ctx")]
    return {name: position for position, name in enumerate(names)}


def names_used_by(function: Any) -> set[str]:
    """Return the globals and attributes that a function names, those of its inner functions included."""
    return names_in(getattr(inspect.unwrap(function), "__code__", None))


def names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*map(names_in, code.co_consts)) if isinstance(code, CodeType) else set()
