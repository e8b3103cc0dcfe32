"""The two bridges. Neither imports a framework until it is called."""

from typing import Any

from parity._models import framework_of


def as_torch(jax_fn: Any, *, jit: bool = False) -> Any:
    """Make a JAX function take and return tensors, with autograd flowing through it.

    Arguments and results are pytrees, and leaves that are not tensors reach the function as they
    are. Higher derivatives, forward mode and `torch.func` work too.

    Example:
        >>> import jax.numpy as jnp, torch
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> as_torch(lambda x: jnp.sum(x**3))(x).backward()
        >>> x.grad
        tensor([ 3., 12.])

    Args:
        jax_fn: A function; or an nnx, linen or Equinox module, or `(apply, params)`.
        jit: Compile it. Python's flags, integers and strings among the arguments are then static.

    Returns:
        A function or, for a module, a `torch.nn.Module` that owns a copy of the weights.
    """
    if framework_of(jax_fn) == "jax":
        from parity._interop.jax_module import wrap_module

        return wrap_module(jax_fn, jit=jit)
    if framework_of(jax_fn) == "torch" or not callable(jax_fn):
        raise TypeError(f"jax_fn is a {type(jax_fn).__name__}; pass a JAX function or module")
    from parity._interop.jax_function import wrap_function

    return wrap_function(jax_fn, jit=jit)


def as_jax(torch_fn: Any, *, result_shapes: Any = None) -> Any:
    """Make a torch function take and return JAX arrays, under `jit`, `grad` and `vmap` too.

    Arguments and results are pytrees, and leaves that are not arrays reach the function as they
    are. Under `jit` and `vmap` the results' shapes must be known beforehand. They are those of an
    earlier plain call, or else of one run on placeholders. A second derivative raises.

    Example:
        >>> import jax, torch
        >>> cubes = as_jax(lambda x: torch.sum(x**3))
        >>> jax.jit(jax.grad(cubes))(jax.numpy.array([1.0, 2.0])).tolist()
        [3.0, 12.0]

    Args:
        torch_fn: A function or a `torch.nn.Module`.
        result_shapes: For a function that cannot run on placeholders: its result with a
            `jax.ShapeDtypeStruct` for each tensor, or a function of the arguments that gives that.

    Returns:
        A function or, for a module, `(apply, params)`. Call it as `apply(params, *args)`, where
        `params` holds a copy of each trainable parameter, by its name.
    """
    if framework_of(torch_fn) == "torch":
        from parity._interop.torch_module import wrap_module

        return wrap_module(torch_fn, result_shapes)
    if framework_of(torch_fn) == "jax" or not callable(torch_fn):
        raise TypeError(f"torch_fn is a {type(torch_fn).__name__}; pass a torch function or module")
    from parity._interop.torch_function import wrap_function

    return wrap_function(torch_fn, result_shapes)
