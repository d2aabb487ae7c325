"""From the core graph to a sequence of loop nests and library calls."""

from fusionfe.executor.segment.segmenter import Segment, segment

__all__ = ["Segment", "segment"]
