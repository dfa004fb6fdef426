"""Joins the layers of a user's model, whose own code keeps running.

What can be joined is decided on a `torch.fx` graph, whoever made it:

    layers, nodes      what a layer, and a node, is known to compute
    rules              which nodes make one convolution
    filter, merging    the arithmetic of that, and where merged filters are faster
    passes, streaming  which others make one pass over a large tensor, and the calls that do so

The graphs come from reading the model's code, which never runs it:

    source, bytecode               a function's syntax tree
    interpreter, recorder, values  turn that into nodes
    lookalikes                     proves that a class with its own `forward` is a convolution or a norm
    every_path                     all that any method may do, with any arguments and attributes
    one_path                       what one `forward` does while its attributes stay as they are

Each way of reading allows its own change:

    swapping, stand_ins    what holds on every path is folded into the layers for good
    shortcut, step         the rest runs in place of a `forward`, under conditions that each call checks
"""
