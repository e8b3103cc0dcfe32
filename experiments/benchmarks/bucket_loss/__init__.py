"""The bucket loss beside its floor, the dense loss and torch's chunked cross-entropy."""
