"""Joins the layers of a user's model, whose own code keeps running.

What can be joined is decided on a `torch.fx` graph, whoever made it:

    layers     what a layer is known to compute
    nodes      the same for the nodes of a graph
    rules      which nodes make one convolution
    filter     the arithmetic of that
    merging    where merged filters are faster

The graphs come from reading the model's source, which never runs it:

    source, interpreter, recorder    turn Python into nodes
    lookalikes                       proves that a class with its own `forward` is a convolution or a norm
    every_path                       all that any method may do, which decides where layers are swapped for `stand_ins`
    one_path                         what a `forward` does while its attributes stay, which a `shortcut` then runs
"""
