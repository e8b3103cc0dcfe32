"""Multi-query associative recall far outside a convolution's window, with and without the memory."""
