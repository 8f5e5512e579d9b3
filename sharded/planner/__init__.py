"""Turns a graph into a program of stages, the same for every device.

`snapshot` describes the pending graph; `values` analyses it; `fusion` cuts it into groups that run in one
pass; `steps` and `blocking` make a loop of each; `lowering` adds the collectives; `traffic` counts the bytes.
`plan` gives the account for `explain`, with the time that `cluster` makes of each stage's `work` and `routes`.
"""
