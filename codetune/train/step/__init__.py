"""One forward and backward pass: attention, loss and compiling, and the probe that chooses among them."""
