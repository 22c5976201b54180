"""A whole simulation as one CUDA kernel, generated from the graphs of one run.

    generation   `source` fills the template `c/play.cu` with the code that a `generator.CodeGenerator` emits for each
                 graph. The generator looks each primitive up in `rules.RULES`, and leaves values that no round can
                 change to `hoisting`.
    execution    `engine` launches the kernel on a `backends.Backend`: a GPU, or the host, which builds the same source.

The *execution scope* is what computes one run's arrays: a thread, with arrays in registers and every loop unrolled, or
a warp, with arrays in scratch memory and loops divided among its lanes. Most rules are independent of the scope.
"""
