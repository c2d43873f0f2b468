"""The public name of `zoo.runtime.allocator`."""

from zoo.runtime.allocator import keep_freed_memory

__all__ = ["keep_freed_memory"]
