"""`as_torch` and `as_jax`. Neither imports a framework until it is called."""

from typing import Any

from parity._models import framework_of


def as_torch(jax_fn: Any, *, jit: bool = False) -> Any:
    """Wrap a JAX function or module so that it takes and returns tensors, and supports autograd.

    Arguments and results are pytrees. Tensors are copied, and all other arguments
    reach the function unchanged. An array that the function only closes over gets no gradient.

    Higher derivatives, forward mode and `torch.func` work too. They run the function again, so its
    results must depend on its arguments alone.

    A call raises `ValueError` for a float64 tensor, or for integers that need more than 32 bits,
    unless JAX's x64 mode is on.

    Args:
        jax_fn: A JAX function; an nnx or Equinox module; a linen module, bound or as `(module,
            variables)`; or `(apply, params)`, which is called as `apply(params, *args)`.
        jit: Whether to compile the function with `jax.jit`. Python booleans, integers and strings
            among the arguments are then static.

    Returns:
        For a function, a function with the same signature that has tensors in place of arrays. For
        a module or `(apply, params)`, a `torch.nn.Module` that owns a copy of the weights, under
        their JAX names and in their JAX layout.

    Raises:
        TypeError: If `jax_fn` is a torch module, is not callable, or is a linen module without its
            variables.

    Examples:
        The gradient of `sum(x**3)` is `3 * x**2`:

        >>> import jax.numpy as jnp
        >>> import torch
        >>> from parity import as_torch
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> as_torch(lambda x: jnp.sum(x**3))(x).backward()
        >>> x.grad
        tensor([ 3., 12.])

        A module's weights become parameters, which a torch optimizer can train:

        >>> from flax import nnx
        >>> layer = as_torch(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> layer(torch.ones(4, 3)).sum().backward()
        >>> layer.kernel.shape, layer.bias.grad
        (torch.Size([3, 2]), tensor([4., 4.]))
    """
    if framework_of(jax_fn) == "jax":
        from parity._bridges.jax_module import wrap_module

        return wrap_module(jax_fn, jit=jit)
    if framework_of(jax_fn) == "torch" or not callable(jax_fn):
        raise TypeError(f"jax_fn is a {type(jax_fn).__name__}; pass a JAX function or module")
    from parity._bridges.jax_function import wrap_function

    return wrap_function(jax_fn, jit=jit)


def as_jax(torch_fn: Any, *, result_shapes: Any = None) -> Any:
    """Wrap a torch function or module so that it takes and returns JAX arrays.

    The result works under `jit`, `grad` and `vmap`, where `vmap` calls the function once for each
    row. Only first derivatives in reverse mode are supported; any other raises.

    Arguments and results are pytrees. JAX and NumPy arrays arrive as copies in tensors, and all other
    arguments reach the function unchanged. The backward pass may run the function again, so its
    results must depend only on its arguments and on torch's random generator.

    Under `jit` and `vmap`, JAX needs the shapes of the results before their values. They are taken
    from an earlier eager call with arguments of the same shapes and dtypes, from `result_shapes`,
    or else from one extra call on zeros.

    Args:
        torch_fn: A torch function, or a `torch.nn.Module`. A module is copied with its current
            mode, buffers and frozen parameters. A call that would update a buffer raises.
        result_shapes: The function's result with a `jax.ShapeDtypeStruct` in place of each tensor,
            or a function that computes this from the arguments. It is needed only if `torch_fn` can
            run neither on zeros nor on the meta device.

    Returns:
        For a function, a function with the same signature that has JAX arrays in place of tensors.
        For a module, a pair `(apply, params)` to call as `apply(params, *args)`, where `params`
        maps the name of each trainable parameter to a copy of it.

    Raises:
        TypeError: If `torch_fn` is a JAX module, or is not callable.

    Examples:
        The gradient of `sum(x**3)` is `3 * x**2`:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import torch
        >>> from parity import as_jax
        >>> cubes = as_jax(lambda x: torch.sum(x**3))
        >>> jax.jit(jax.grad(cubes))(jnp.array([1.0, 2.0])).tolist()
        [3.0, 12.0]

        A module becomes a function of its parameters:

        >>> apply, params = as_jax(torch.nn.Linear(3, 2))
        >>> grads = jax.grad(lambda params: apply(params, jnp.ones((4, 3))).sum())(params)
        >>> grads["weight"].shape, grads["bias"].tolist()
        ((2, 3), [4.0, 4.0])
    """
    if framework_of(torch_fn) == "torch":
        from parity._bridges.torch_module import wrap_module

        return wrap_module(torch_fn, result_shapes)
    if framework_of(torch_fn) == "jax" or not callable(torch_fn):
        raise TypeError(f"torch_fn is a {type(torch_fn).__name__}; pass a torch function or module")
    from parity._bridges.torch_function import wrap_function

    return wrap_function(torch_fn, result_shapes)
