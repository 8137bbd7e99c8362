"""Stands in for a head's logits between the output layer and the loss, and makes them if any other code reads them.

`LazyLogits` is a tensor with the logits' shape and a node in the graph, but no values. It records the few steps that
upstream takes on the way to a loss. On any other use, stock's product and those steps run after all, and it becomes a
plain tensor in place. It has had its node all along, so even an `autograd.Function` passes its gradient on.

Under TP one rank may read the logits alone, and yet all must then make them. So the ranks `meet`: each goes there when
it reads the logits, before each loss, and when the code that holds them returns.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_memfix.kernels.transform import Transform
from megatron_memfix.patches.common import compat, peers, tiled_function
from megatron_memfix.patches.common.gradient_sums import GradientSums
from megatron_memfix.patches.common.logit_transforms import Step
from megatron_memfix.patches.heads.factors import Factors
from megatron_memfix.rules import support
from megatron_memfix.runtime.session import session

_PROPERTIES = "shape", "ndim", "dtype", "device", "is_cuda", "is_meta", "layout", "requires_grad", "grad_fn"
_WITHOUT_VALUES = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "_base")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")),
}


@dataclass(eq=False)
class Product:
    """A matrix product that has been put off, with all that stock would have done to it since."""

    patch: str
    multiply: Callable[..., Tensor]  # stock's own, whose arguments may be replaced by name
    inputs: Sequence[Tensor]  # the hidden states, and then the parameters
    group: dist.ProcessGroup | None
    make_room: Callable[[], None]
    # Each step takes the result at an earlier place. The first takes the product itself.
    history: list[tuple[int, Step]] = field(default_factory=lambda: [(0, lambda logits: logits)])
    holders: list[weakref.ref["LazyLogits"]] = field(default_factory=list)
    is_inference: bool = field(default_factory=torch.is_inference_mode_enabled)
    is_made: bool = False

    def compute(self, place: int, **replaced: Any) -> Tensor:
        """Return the logits at this place of the history, as stock computes them."""
        source, step = self.history[place]
        return step(self.compute(source, **replaced) if place else self.multiply(**replaced))

    def living(self) -> list["LazyLogits"]:
        return [logits for holder in self.holders if (logits := holder()) is not None]

    def make(self) -> None:
        """Run the whole history, and give each holder its values. It is a collective."""
        self.make_room()
        with torch.inference_mode(self.is_inference), torch.no_grad():
            results = [self.compute(0)]
            for source, step in self.history[1:]:
                results.append(step(results[source]))
            for logits in self.living():
                values = results[logits.place]
                vars(logits).clear()
                logits.__class__, logits.data = Tensor, values  # type: ignore[assignment]
        self.holders, self.is_made = [], True


class LazyLogits(Tensor):
    """Logits that have not been computed."""

    product: Product
    place: int  # in the product's history
    factors: Factors | None  # None if no chunked loss could stand in for these
    is_transposed: bool = False  # whether stock's would have their first two strides swapped
    # Each token's largest logit in this shard, and its column, if the loss was asked to note them.
    largest_SB: tuple[Tensor, Tensor] | None = None

    def then(self, step: Step, transform: Transform | None = None, dtype: torch.dtype | None = None) -> "LazyLogits":
        """Return the result of a step that keeps the shape, and that amounts to this transform."""
        factors = self._factors_now()
        if factors is not None and transform is not None:
            factors = factors.then(transform)
        place = self.note(step)
        result = _Unmade.apply(self.product, place, self.shape, dtype or self.dtype, *self.product.inputs)
        return _hold(result, self.product, place, factors, self.is_transposed and step is not Tensor.contiguous)

    def note(self, step: Step) -> int:
        """Add a step on these logits to the history, and return its place."""
        self.product.history.append((self.place, step))
        return len(self.product.history) - 1

    def fill(self, reader: str = "") -> None:
        """Become a plain tensor, as the same logits do on the other ranks. The report names the reader."""
        if reader:
            compat.check(self.product.patch, None, support.NEEDS_LOGITS.found(reader))
        if self.product in session.state(_Open).products:
            meet(self.product)
        else:
            self.product.make()

    def transpose(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or args not in ((0, 1), (1, 0)):
            return super().transpose(*args, **kwargs)
        factors = self._factors_now()
        view = super().__torch_function__(Tensor.transpose, (LazyLogits,), (self, 0, 1))
        place = self.note(lambda logits: logits.transpose(0, 1))
        factors = factors and replace(factors, samples_first=not factors.samples_first)
        return _hold(view, self.product, place, factors, not self.is_transposed)

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return these same logits wherever stock would, so that an edit in place reaches the graph of both names."""
        if args or kwargs:
            return super().contiguous(*args, **kwargs)
        return self.then(Tensor.contiguous) if self.is_transposed and 1 not in self.shape[:2] else self

    def float(self) -> Tensor:
        return self if self.dtype == torch.float32 else self.then(Tensor.float, dtype=torch.float32)

    @torch.no_grad()
    def detach(self) -> Tensor:
        return self.then(Tensor.detach)

    def div_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Divide by a temperature. That can wait only if nothing else has seen these logits or could alias them."""
        history, factors = self.product.history, self._factors_now()
        is_temperature = len(args) == 1 and not kwargs and isinstance(args[0], int | float) and args[0] > 0
        # `Float16Module` detaches the logits only to read their type.
        is_latest = all(step is Tensor.detach for _, step in history[self.place + 1 :])
        if not is_temperature or factors is None or not is_latest or len(self.product.living()) > 1:
            return super().div_(*args, **kwargs)
        source, step = history[self.place]
        history[self.place] = source, lambda logits: step(logits) / args[0]
        self.factors = factors.then(Transform(1 / args[0]))
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _WITHOUT_VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        if function == Tensor.data.__get__:  # type: ignore[attr-defined]  # `Float16Module` reads its type.
            return args[0].detach()
        if function in (Tensor.max, torch.argmax) and (*args[1:], *kwargs.values()) == (-1,) and args[0].largest_SB:
            # MTP's acceptance rate reads these. A row without a label gives zeros.
            return args[0].largest_SB if function is Tensor.max else args[0].largest_SB[1]
        for logits in _among((*args, *kwargs.values())):
            logits.fill(f"it calls `{getattr(function, '__name__', function)}`")
        return function(*args, **kwargs)

    def _factors_now(self) -> Factors | None:
        """Return the factors, unless a step taken now would leave the graph that they are in."""
        return self.factors if torch.is_grad_enabled() or not self.requires_grad else None


@dataclass
class _Open:
    products: list[Product] = field(default_factory=list)  # in the same order on every rank


def put_off(product: Product, shape: Sequence[int], factors: Factors | None = None) -> LazyLogits:
    """Return the product's logits without computing them. Every rank must `close` after it."""
    session.state(_Open).products.append(product)
    return _hold(_Unmade.apply(product, 0, shape, product.inputs[0].dtype, *product.inputs), product, 0, factors)


def without_source(run_head: Callable[[], Any]) -> Any:
    """Return the head's result, cut off from the logits that it is a view of unless other code holds those.

    With one sample, `transpose(0, 1).contiguous()` is a view. It keeps its source alive, so `div_` could not wait.
    """
    result = run_head()
    if not isinstance(result, LazyLogits) or not isinstance(result._base, LazyLogits):
        return result
    source, is_swapped = weakref.ref(result._base), result.is_transposed != result._base.is_transposed
    result = result.then(lambda logits: logits)  # This drops the view, and with it a source that nothing else holds.
    if (held := source()) is None:
        return result
    return held.transpose(0, 1) if is_swapped else held


def meet(wanted: Product | None = None) -> None:
    """Make the logits that any rank wants, until this rank has its own, or until all are here and want none."""
    products = session.state(_Open).products
    while not all(each.is_made for each in ([wanted] if wanted else products)):
        place = peers.largest(products.index(wanted) if wanted else -1, products[0].group)
        if place < 0:
            return
        if products[place] is not wanted:
            compat.check(products[place].patch, None, support.OTHER_RANK.found())
        products[place].make()


def close(makes_kept: bool = False) -> None:
    """Meet for the last time. With `makes_kept`, first make the logits that some code has kept for later."""
    products = session.state(_Open).products
    for product in products if makes_kept else ():
        for logits in product.living()[:1]:
            logits.fill("it keeps them")
    meet()
    products.clear()


def _hold(
    tensor: Tensor, product: Product, place: int, factors: Factors | None, is_transposed: bool = False
) -> LazyLogits:
    tensor.__class__ = LazyLogits
    logits = cast(LazyLogits, tensor)
    logits.product, logits.place, logits.factors, logits.is_transposed = product, place, factors, is_transposed
    product.holders.append(weakref.ref(logits))
    return logits


def _among(values: Sequence[Any]) -> Iterator[LazyLogits]:
    for value in values:
        if isinstance(value, LazyLogits):
            yield value
        elif isinstance(value, tuple | list):
            yield from _among(value)


class _Unmade(torch.autograd.Function):
    """Gives one NaN in the logits' shape. Only code that reads them sends a gradient, which takes stock's way back."""

    @staticmethod
    def forward(
        ctx: Any, product: Product, place: int, shape: Sequence[int], dtype: torch.dtype, *inputs: Tensor
    ) -> Tensor:
        ctx.product, ctx.place = product, place
        return inputs[0].new_full((), torch.nan, dtype=dtype).expand(shape).data

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *parameters = ctx.product.inputs
        sums = GradientSums([each for each in parameters if each.requires_grad])
        with sums.collecting(1):
            grad_hidden = tiled_function.differentiate(
                lambda leaf: [ctx.product.compute(ctx.place, input=leaf)], sums, [hidden], [True], [grad]
            )
        found = iter(sums.results())
        return None, None, None, None, *grad_hidden, *(next(found) if x.requires_grad else None for x in parameters)
