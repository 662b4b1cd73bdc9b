"""BaRT's barrage of random transforms (Raff et al., CVPR 2019).

`barrage.Barrage` samples a chain of `transform.Transform`s for each image, from those in `registry`
and the user's. `chain.run_chains` applies the chains and defines their gradient, with one of two
executors: `by_position`, which uses `routing` and `host_callbacks`, or `by_schedule`, which uses
`scheduling`. Both apply a transform to an image through `stages`.
"""
