"""A guard against model files whose spec describes a larger network than their weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from mien.errors import MienError

_EXTRA_TENSORS, _EXTRA_ELEMENTS = 1000, 50_000_000  # for heads that are built and then removed


@contextmanager
def limit_parameter_count(weights: Iterable[Tensor]) -> Iterator[None]:
    """Limit the parameters that modules register inside the context.

    Args:
        weights: The stored tensors. Their number bounds the parameter tensors, and their distinct
            storage bytes bound the parameter elements.

    Raises:
        MienError: If a registered parameter exceeds either limit.
    """
    storages = [weight.untyped_storage() for weight in weights]
    byte_count = sum({storage.data_ptr(): len(storage) for storage in storages}.values())
    tensor_budget, element_budget = len(storages) + _EXTRA_TENSORS, byte_count + _EXTRA_ELEMENTS

    def count_parameter(_module: object, _name: str, parameter: Tensor | None) -> None:
        nonlocal tensor_budget, element_budget
        tensor_budget -= 1
        if not (parameter is None or is_lazy(parameter) or parameter.is_meta):
            element_budget -= parameter.numel()
        if min(tensor_budget, element_budget) < 0:
            raise MienError("the network spec requires more parameters than the stored weights")

    with register_module_parameter_registration_hook(count_parameter):
        yield
