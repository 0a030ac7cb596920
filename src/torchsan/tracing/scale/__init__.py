"""Compare the steps that N GPUs make with those that one makes from the same samples.

`many` records its samples, weights, gradients and `calls`. `one` is fed those `samples`, joins the `shards`, and
compares. Both are made `steady`. Where they differ, `causes` and `rates` say why.
"""
