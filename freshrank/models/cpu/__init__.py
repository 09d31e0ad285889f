"""The networks on a CPU: their forward and backward passes, written by hand.

A minibatch is so small that autograd's bookkeeping would cost several times its arithmetic. The
torch modules own the weights and define the result; the tests hold these passes equal to them.
A *slope* is the gradient of the loss with respect to some intermediate value.
"""
