"""One module an operation: check the input, choose the backend, and the reference in torch."""
