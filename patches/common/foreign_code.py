"""Tells upstream's functions from those that a user or another library has put in their place. It calls none of them.

It goes by where a function was defined, so it cannot see an edit inside upstream's source. `numeric_check` finds those.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import wrapt

from megatron_memfix.patches.common import hooks
from megatron_memfix.runtime.session import session

# The functions of these packages are searched for the other functions that they call.
TRAINERS = frozenset({"megatron", "mcore_bridge", "swift", "peft"})
# Only these may add a hook to a module, or hide one of its methods.
OWNERS = TRAINERS | {"transformer_engine", "transformers", "megatron_memfix"}
REMOTE_CODE = "transformers_modules"  # where transformers imports a model's own files
LIBRARIES = frozenset(
    {"torch", "triton", "apex", "flash_attn", "fla", "einops", "causal_conv1d", "mamba_ssm", "timm", "wrapt"}
) | {"deep_ep", "deep_ep_cpp", REMOTE_CODE}


class Reach(NamedTuple):
    """What a call of some methods of a class can get to."""

    names: frozenset[str]  # every attribute that the class's own methods name
    replaced: tuple[str, ...]  # the functions on the way that are not upstream's own


def package_of(value: Any) -> str:
    """Return the top-level package that defines a function or a class."""
    name = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
    return str(name).partition(".")[0]


def is_upstream(value: Any, trusted: str = "") -> bool:
    """Return whether upstream defines this. A search may count one `trusted` package as upstream besides."""
    package = package_of(value)
    if package in OWNERS or package in LIBRARIES or package in sys.stdlib_module_names or package == trusted:
        return True
    return f"{value.__module__}.{value.__qualname__}" in session.state(_Known).adopted


def adopt(name: str, is_adopted: bool) -> None:
    """Say whether another package's function, given by its full name, counts as upstream's own from now on."""
    known = session.state(_Known)
    known.adopted = known.adopted | {name} if is_adopted else known.adopted - {name}
    known.reaches.clear()
    known.version += 1


def is_foreign(function: Any, must_be_owners: bool = False, trusted: str = "") -> bool:
    """Return whether a callable runs code that is not upstream's own, through any wrappers.

    A hook, or a method on one instance, `must_be_owners`: made of torch's functions alone, it is still the user's.
    An installed library's decorator may wrap upstream's function, as some do in upstream's own source.
    """
    links = list(_links(function))
    if must_be_owners:
        return not links or package_of(links[0]) not in OWNERS or not all(map(is_upstream, links))
    is_own = partial(is_upstream, trusted=trusted)
    return bool(links) and not (is_own(links[-1]) and all(is_own(x) or _is_installed(x) for x in links))


def _is_installed(value: Any) -> bool:
    file = getattr(sys.modules.get(package_of(value)), "__file__", None) or ""
    return "site-packages" in file or "dist-packages" in file


def _links(value: Any) -> Iterator[Any]:
    """Yield the plain functions and classes that a callable consists of, from the outermost wrapper inwards."""
    if issubclass(type(value), wrapt.FunctionWrapper | wrapt.BoundFunctionWrapper):
        yield from _links(value._self_wrapper)
        yield from _links(value.__wrapped__)
    elif isinstance(value, MethodType | classmethod | staticmethod):
        yield from _links(value.__func__)
    elif isinstance(value, property):
        yield from _links(value.fget)
    elif isinstance(value, partial):
        yield from _links(value.func)
    elif isinstance(value, type):
        yield value
    elif callable(value) and not isinstance(value, BuiltinFunctionType):
        yield value if isinstance(value, FunctionType) else type(value)
        yield from _links(inspect.getattr_static(value, "__wrapped__", None))


@dataclass
class _Known:
    """All that has been searched, and each binding of a name that the search has read."""

    reaches: dict[tuple[type, frozenset[str]], Reach] = field(default_factory=dict)
    places: dict[tuple[int | type, str], tuple[Mapping[str, Any], str]] = field(default_factory=dict)
    values: list[Any] = field(default_factory=list)
    version: int = 0
    adopted: frozenset[str] = frozenset()


def refresh() -> int:
    """Look at every binding again, and return a number that changes whenever an earlier `reach` may have."""
    known = session.state(_Known)
    values = [namespace.get(name) for namespace, name in known.places.values()]
    changed = [pair for pair in zip(known.values, values, strict=True) if pair[0] is not pair[1]]
    known.values = values
    # Upstream swaps some of its own functions for each forward pass, which needs no new search.
    if any(is_foreign(value) for pair in changed for value in pair):
        known.reaches.clear()
        known.version += 1
    return known.version


def reach(cls: type, entries: frozenset[str]) -> Reach:
    """Search the code that these methods of a class call, by the names in it. Call `refresh` first."""
    known = session.state(_Known)
    if (cls, entries) not in known.reaches:
        search = _Search(known, cls)
        for name in entries:
            search.visit_attribute(cls, name)
        known.reaches[cls, entries] = Reach(frozenset(search.names | entries), tuple(sorted(search.replaced)))
    return known.reaches[cls, entries]


def replaced_methods(instance: Any, entries: frozenset[str]) -> list[str]:
    """Return what is not upstream's own among all that these methods of an object call. Call `refresh` first."""
    cls, space = type(instance), vars(instance)
    found = reach(cls, entries)
    hiding = (name for name in sorted(found.names & space.keys()) if callable(getattr(cls, name, None)))
    own = [f"{cls.__name__}.{name}" for name in hiding if is_foreign(space[name], must_be_owners=True)]
    return [*own, *found.replaced]


def replaced_functions(module: ModuleType, name: str, trusted: str = "") -> tuple[str, ...]:
    """Return what is not upstream's own among a module's function and all that it calls. Call `refresh` first."""
    known, key = session.state(_Known), (ModuleType, frozenset({f"{module.__name__}.{name}", trusted}))
    if key not in known.reaches:
        search = _Search(known, ModuleType, trusted)
        search._visit_global(vars(module), name, set())
        known.reaches[key] = Reach(frozenset(), tuple(sorted(search.replaced)))
    return known.reaches[key].replaced


class _Search:
    def __init__(self, known: _Known, cls: type, trusted: str = "") -> None:
        self.known, self.cls, self.trusted = known, cls, trusted
        self.searched = TRAINERS | {trusted}
        self.names: set[str] = set()
        self.replaced: set[str] = set()
        self._seen: set[tuple[Any, str]] = set()

    def visit_attribute(self, cls: type, name: str) -> None:
        """Visit each base's version of a method, since `super()` may call any, and a user may add one to any."""
        if (cls, name) in self._seen:
            return
        self._seen.add((cls, name))
        bases = cls.__mro__[:-1]
        if any(name in vars(base) for base in bases):
            for base in bases:
                value = self._read(base, vars(base), name)
                if is_foreign(value, trusted=self.trusted):
                    self.replaced.add(f"{base.__name__}.{name}")
                elif not isinstance(value, type):
                    self._follow(value, cls)

    def _visit_global(self, namespace: dict[str, Any], name: str, names: set[str]) -> None:
        """Visit a function of a module. Of a module or a class, visit the members that the caller `names`."""
        value = namespace.get(name)
        if isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] in self.searched:
                for member in names & vars(value).keys():
                    if not isinstance(vars(value)[member], ModuleType):
                        self._visit_global(vars(value), member, names)
            return
        if not callable(value):
            return
        if issubclass(type(value), type) and package_of(value) in self.searched:
            for member in names | ({"forward", "backward"} if "apply" in names else set()):
                self.visit_attribute(value, member)
        if (id(namespace), name) in self._seen:
            return
        self._seen.add((id(namespace), name))
        self._read(id(namespace), namespace, name)
        # Upstream imports from many optional libraries, so whatever is installed may be its own choice.
        if is_foreign(value) and not all(is_upstream(x, self.trusted) or _is_installed(x) for x in _links(value)):
            self.replaced.add(f"{namespace['__name__']}.{name}")
        else:
            self._follow(value, None)

    def _follow(self, value: Any, cls: type | None) -> None:
        for function in _links(value):
            if not isinstance(function, FunctionType):
                continue
            names = hooks.names_in(function.__code__)
            if cls is self.cls:
                self.names |= names
            if package_of(function) not in self.searched:
                continue
            for library in (vars(torch), vars(torch.nn.functional)):
                for name in names & library.keys():
                    if not isinstance(library[name], ModuleType):
                        self._visit_global(library, name, names)
            for name in names:
                if cls is not None:
                    self.visit_attribute(cls, name)
                # A function that imports a module names it too.
                self._visit_global(sys.modules if "." in name else function.__globals__, name, names)

    def _read(self, owner: int | type, namespace: Mapping[str, Any], name: str) -> Any:
        if (owner, name) not in self.known.places:
            self.known.places[owner, name] = namespace, name
            self.known.values.append(namespace.get(name))
        return namespace.get(name)
