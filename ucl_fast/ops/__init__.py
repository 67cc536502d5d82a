"""One module an operation: check the input, choose the backend, and the plain torch twin."""
