"""The public checks: of functions, gradients, modules and optimizers, the search, and twins."""
