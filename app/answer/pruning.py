"""When an answer has fallen behind the others to its question. The server and the replay both run this code."""

from collections.abc import Mapping

from pydantic import BaseModel, Field

NONE_FINISHED = -1.0


class Pruning(BaseModel):
    """A row ends when its score is no more than a share of the best. The share grows with length, to 1."""

    horizon: int = Field(ge=1, description="The length from which only the leader goes on.")
    stride: int = Field(4, ge=1, description="Rows are compared at each multiple of this length.")

    def behind(self, length: int, running: Mapping[int, float], finished: float) -> list[int]:
        """`running` has each open row's score at this length, and `finished` is the best among rows that ended well."""
        leader = max(running, key=running.__getitem__)
        bar = min(1, length / self.horizon) * max(running[leader], finished)
        return [row for row, score in running.items() if score <= bar and (row != leader or score <= finished)]
