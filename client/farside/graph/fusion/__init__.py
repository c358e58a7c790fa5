"""Running a group of large ops a block of rows at a time, so that what passes between them stays in the cache.

Each op's own kernel does the work, on rows that do not depend on each other, so the bits are those of running the ops
one by one. `nodes` says which ops can wait, `passes` runs them, and `writes` runs those that end in an assignment.
`whole` is for an op that joins no group, and `traced` finds the groups in a program.
"""
