"""Finds the user's own code in a module: hooks, replaced functions, unknown children and trained tensors.

A patch reruns or skips parts of a module, which such code could notice. The search takes milliseconds, so its result
stays on the module, and each micro-batch only tests that nothing has changed. The same record lets a recompute see
the module as its forward pass did.
"""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_memfix.patches.common import foreign_code
from megatron_memfix.patches.common.objects import override_attr
from megatron_memfix.rules import support
from megatron_memfix.rules.conditions import SkipReason
from megatron_memfix.runtime import torch_compat
from megatron_memfix.runtime.session import session

ATTRIBUTE = "_memfix_structure"
CALL = frozenset({"forward", "__call__"})
# What a program may switch between a forward pass and its backward pass: `train()`, dropout and peft's adapters.
SWITCHES = "training", "p", "_disable_adapters", "_active_adapter"
HELPERS = frozenset({"token_dispatcher", "_comm_manager"})  # These are no modules, but run as a module's children do.
ROUTER_COUNTS = "local_tokens_per_expert", "global_tokens_per_expert", "ga_steps"  # Each pass adds to these buffers.


class Finding(NamedTuple):
    path: str  # of the module that has it, below the root
    reason: SkipReason


class Structure:
    """A module's tree as it was when it was searched. It holds no strong reference to the module itself."""

    def __init__(self, root: nn.Module, code_version: int) -> None:
        vars(root)[ATTRIBUTE] = self
        self.code_version, self._root = code_version, weakref.ref(root)
        self.findings: list[Finding] = []
        self._pre_hooked: dict[str, SkipReason] = {}  # by path
        self._members: list[Any] = []  # all but the root
        self._tables: list[dict] = []  # of hooks and children, which compare by identity
        self._parameter_tables: list[dict] = []  # A tensor's `==` does not, so these are apart.
        self._buffers: list[tuple[dict, str]] = []
        self._attributes: list[tuple[int, str]] = []  # Each is a member's place, with 0 for the root, and a name.
        self._switches: list[tuple[int, str]] = []
        self._config_functions: dict[tuple[int, str], tuple[dict, str, Any]] = {}
        self._search(root, "", CALL)

        spaces = self._spaces()
        self._types, self._names = list(map(type, (root, *self._members))), list(map(frozenset, spaces))
        self._sizes, self._values = list(map(len, spaces)), _read(spaces, self._attributes)
        self._copies = [dict(table) for table in self._tables]
        self._parameter_copies = [dict(table) for table in self._parameter_tables]
        self._parameters = [each for table in self._parameter_tables for each in table.values() if each is not None]
        self._parameter_ids = _ids(self._parameter_tables)

    def __reduce__(self) -> tuple:
        return type(None), ()  # A copy of the module is searched anew.

    def inside(self, path: str = "", without: Sequence[str] = ()) -> list[SkipReason]:
        """Return the reasons in one module's subtree, `without` some of its children.

        Its own hooks are left out, since they run outside its `forward`. A forward pre-hook on it or above it counts,
        since that may prepare what is inside.
        """
        prefix = f"{path}.".lstrip(".")
        others = tuple(f"{prefix}{child}." for child in without)
        own = [reason for place, reason in self.findings if place == path and reason.rule is not support.HOOKED_MODULE]
        below = (finding for finding in self.findings if finding.path != path and finding.path.startswith(prefix))
        above = [reason for place, reason in self._pre_hooked.items() if prefix.startswith(f"{place}.".lstrip("."))]
        return own + above + [reason for place, reason in below if not f"{place}.".startswith(others)]

    def outside(self, *paths: str) -> list[SkipReason]:
        """Return all reasons but those in these modules' subtrees."""
        prefixes = tuple(f"{path}." for path in paths)
        return [reason for place, reason in self.findings if not f"{place}.".startswith(prefixes)]

    def is_current(self) -> bool:
        spaces = self._spaces()
        return (
            self._tables == self._copies
            and list(map(len, spaces)) == self._sizes
            and all(map(operator.is_, _read(spaces, self._attributes), self._values))
            and all(space.get(name) is value for space, name, value in self._config_functions.values())
            and _ids(self._parameter_tables) == self._parameter_ids
            and list(map(type, (self._root(), *self._members))) == self._types
        )

    def state(self) -> "State":
        requires_grad = list(map(operator.attrgetter("requires_grad"), self._parameters))
        return State(self, _read(self._spaces(), self._switches), requires_grad)

    def versions(self, *others: Tensor) -> list[int]:
        """Return numbers that change with any write in place to a parameter, a buffer or one of the `others`."""
        buffers = [table[name] for table, name in self._buffers if table.get(name) is not None]
        with torch_compat.as_plain_tensors():  # A parked weight must stay on the host.
            return [*map(torch_compat.version, (*self._parameters, *buffers, *others)), *map(id, buffers)]

    def has_gradient_hooks(self) -> bool:
        with torch_compat.as_plain_tensors():
            return any(map(torch_compat.is_hooked, self._parameters))

    def shares_a_parameter_with(self, other: "Structure") -> bool:
        return not set(map(id, self._parameters)).isdisjoint(map(id, other._parameters))

    def _spaces(self) -> list[dict[str, Any]]:
        return [each.__dict__ for each in (self._root(), *self._members)]

    def _search(self, member: Any, path: str, entries: frozenset[str]) -> None:
        """Search a module or one of `HELPERS`, whose parent's code names `entries`, and then its children."""
        if path:
            self._members.append(member)
        place, space, reach = len(self._members), vars(member), foreign_code.reach(type(member), entries)
        label = path or type(member).__name__
        found = [support.REPLACED_FUNCTION.found(name) for name in reach.replaced]
        if not all(map(foreign_code.is_upstream, type(member).__mro__)):
            found = [support.FOREIGN_MODULE.found(type(member).__name__)]
        for name in sorted(reach.names & space.keys()):
            value, hides_method = space[name], callable(getattr(type(member), name, None))
            if callable(value):
                self._attributes.append((place, name))
            if callable(value) and foreign_code.is_foreign(value, must_be_owners=hides_method):
                found.append(support.REPLACED_FUNCTION.found(f"{label}.{name}"))
        children = {name: space[name] for name in space.keys() & HELPERS}
        self._attributes += [(place, name) for name in children]

        if isinstance(member, nn.Module):
            children |= {name: child for name, child in member._modules.items() if child is not None}
            hook_tables = torch_compat.hook_tables(member)
            if _has_foreign_hook(hook_tables):
                found.append(support.HOOKED_MODULE.found(label))
            if _has_foreign_hook(hook_tables[:1]):
                self._pre_hooked[path] = found[-1]
            if "parametrizations" in children:  # torch may cache their results, with a graph.
                found.append(support.TRAINED_TENSOR.found(f"{label}.parametrizations"))
            tensors = {name: each for name, each in space.items() if isinstance(each, Tensor)}
            self._attributes += [(place, name) for name in tensors]
            computed = {name: each for name, each in member._parameters.items() if getattr(each, "grad_fn", None)}
            trained = (
                name
                for name, each in (tensors | member._buffers | computed).items()
                if getattr(each, "requires_grad", 0)
            )
            found += [support.TRAINED_TENSOR.found(f"{label}.{name}") for name in trained]
            self._tables += [*hook_tables, member._modules]
            self._tables += [space["scaling"]] if isinstance(space.get("scaling"), dict) else []  # peft's, by adapter
            (self._parameter_tables if member._parameters else self._tables).append(member._parameters)
            self._buffers += [(member._buffers, name) for name in member._buffers if name not in ROUTER_COUNTS]
            self._switches += [(place, name) for name in SWITCHES if name in space]

        found += self._search_config(space.get("config"), reach.names)
        self.findings += [Finding(path, reason) for reason in found]
        for name, child in children.items():
            # A parent may call any method of a child's, but torch's own are no part of a model's arithmetic.
            named = frozenset(
                each for each in reach.names if hasattr(type(child), each) and not hasattr(nn.Module, each)
            )
            self._search(child, f"{path}.{name}".lstrip("."), CALL | named)

    def _search_config(self, config: Any, names: frozenset[str]) -> Iterator[SkipReason]:
        """Yield a reason for each function of the user's that a module's code may read from its config."""
        for name in sorted(names & getattr(config, "__dict__", {}).keys()):
            if callable(value := vars(config)[name]):
                self._config_functions[id(config), name] = vars(config), name, value
                if foreign_code.is_foreign(value):
                    yield support.REPLACED_FUNCTION.found(f"config.{name}")


class State(NamedTuple):
    """A module's structure and its switches at one moment."""

    structure: Structure
    switches: list[Any]
    requires_grad: list[bool]

    def is_current(self) -> bool:
        """Return whether the switches and `requires_grad` still have these values."""
        return self.structure._root() is None or self.structure.state() == self

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the module back in this state for a while, with the hooks, children and parameters that it had."""
        own = self.structure
        if own._root() is None or (own.is_current() and self.is_current()):
            yield
            return
        spaces = own._spaces()
        with contextlib.ExitStack() as stack:
            for table, copy in zip(
                own._tables + own._parameter_tables, own._copies + own._parameter_copies, strict=True
            ):
                if _ids([table]) != _ids([copy]):
                    stack.callback(_refill, table, dict(table))
                    _refill(table, copy)
            for (place, name), value in zip(own._attributes + own._switches, own._values + self.switches, strict=True):
                if name in spaces[place] and not isinstance(value, Tensor):
                    stack.callback(spaces[place].update, {name: spaces[place][name]})
                    spaces[place][name] = value
            for space, names, cls in zip(spaces, own._names, own._types, strict=True):
                added_methods = [name for name in space.keys() - names if callable(getattr(cls, name, None))]
                stack.callback(space.update, {name: space.pop(name) for name in added_methods})
            for parameter, requires_grad in zip(own._parameters, self.requires_grad, strict=True):
                if parameter.requires_grad != requires_grad:
                    stack.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(requires_grad)
            yield


def of(module: Any, code_version: int) -> Structure:
    """Return the module's structure, searched again only if it has changed. The version is `foreign_code`'s."""
    known = vars(module).get(ATTRIBUTE)
    if known is not None and known._root() is module and known.code_version == code_version and known.is_current():
        return known
    return Structure(module, code_version)


def has_own_code(module: Any) -> bool:
    """Return whether any code of the user's would run inside a call of this module."""
    return bool(of(module, foreign_code.refresh()).findings) or _has_foreign_hook(torch_compat.hook_tables(None))


def has_own_call(module: nn.Module) -> bool:
    """Return whether the user has hooked this module, or replaced any of its `forward`. No child counts.

    Classes and modules count as they were at the last `foreign_code.refresh`.
    """
    return _has_foreign_hook(torch_compat.hook_tables(module)) or bool(foreign_code.replaced_methods(module, CALL))


@dataclass
class _Running:
    state: State | None = None


def running(state: State | None) -> contextlib.AbstractContextManager[None]:
    """Make this the state that each `TiledFunction` made inside will restore for its backward pass."""
    return override_attr(session.state(_Running), "state", state)


def as_it_is() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a context that restores the running state."""
    state = session.state(_Running).state
    return contextlib.nullcontext if state is None else state.restored


def running_module_is_watched() -> bool:
    """Return whether the running layer holds code of the user's, which may read what upstream leaves on its modules."""
    state = session.state(_Running).state
    return state is not None and (bool(state.structure.findings) or _has_foreign_hook(torch_compat.hook_tables(None)))


def process_wide() -> list[SkipReason]:
    """Return the reasons that hold for every module at this moment: global hooks, and saved-tensor hooks."""
    found = [support.HOOKED_MODULE.found("global")] if _has_foreign_hook(torch_compat.hook_tables(None)) else []
    return found + ([support.SAVED_TENSOR_HOOKS.found()] if saved_tensor_hooks_are_on() else [])


def saved_tensor_hooks_are_on() -> bool:
    """Return whether autograd hands what it saves to some hooks, as under torch's non-reentrant checkpoint."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # It refuses if there are any.
            return False
    except RuntimeError:
        return True


def _has_foreign_hook(tables: list[dict]) -> bool:
    return any(foreign_code.is_foreign(hook, must_be_owners=True) for table in tables for hook in table.values())


def _read(spaces: list[dict[str, Any]], places: list[tuple[int, str]]) -> list[Any]:
    return [spaces[place].get(name) for place, name in places]


def _ids(tables: list[dict]) -> list[int]:
    return list(map(id, itertools.chain.from_iterable(table.values() for table in tables)))


def _refill(table: dict, contents: dict) -> None:
    table.clear()
    table.update(contents)
