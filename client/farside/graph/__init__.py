"""The format of a traced function, and its interpreter. Importing this package defines the ops that run one."""

from farside.graph import ops as ops
