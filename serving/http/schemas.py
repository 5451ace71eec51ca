"""Schemas and limits of HTTP request and response bodies."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, model_validator

from chronorec.events.dataset.reader import SeenItemRule

MAX_BODY_BYTES = 4 * 2**20
BODY_TIMEOUT_SECONDS = 30
MAX_ACTIVE_REQUESTS = 1024
MAX_EVENTS = 20_000
MAX_TOP = 1000
MAX_RESULT_ROWS = 100_000  # users x top
MAX_FILTER_IDS = 100_000  # allowed or blocked items

Text = Annotated[str, Field(min_length=1, max_length=1024)]
Id = Text | StrictInt
Time = StrictInt | StrictFloat | Text
Top = Annotated[int, Field(ge=1, le=MAX_TOP)]
IdList = Annotated[list[Id], Field(max_length=MAX_FILTER_IDS)]


class ApiModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Event(ApiModel):
    user_id: Id | None = Field(None, description="Optional if the history belongs to one user")
    item_id: Id | None = Field(description="null for a user without a history")
    timestamp: Time | None = Field(None, description="Unix time or ISO 8601")

    @model_validator(mode="after")
    def _require_timestamp(self) -> Self:
        if self.item_id is not None and self.timestamp is None:
            raise ValueError("timestamp is required unless item_id is null")
        return self


class HistoryRequest(ApiModel):
    history: Annotated[list[Event], Field(max_length=MAX_EVENTS)]
    at: Time | None = Field(None, description="The time of the request; later events are ignored. Default: now")

    def dump_events(self) -> list[dict[str, object]]:
        return [vars(event) for event in self.history]


class RecommendRequest(HistoryRequest):
    top: Top = 10
    seen: SeenItemRule | None = None
    diversity: float | None = None
    allow: IdList | None = None
    block: IdList | None = None

    @model_validator(mode="after")
    def _check_result_size(self) -> Self:
        if len({event.user_id for event in self.history}) * self.top > MAX_RESULT_ROWS:
            raise ValueError(f"the user count times top must be at most {MAX_RESULT_ROWS:,}")
        return self


class ExplainRequest(HistoryRequest):
    top: Top = 5


class BestTimesRequest(HistoryRequest):
    item_id: Id
    top: Top = 5
    days: int = 7


class Recommendation(ApiModel):
    user_id: str
    rank: int
    item_id: str
    score: float | None = Field(description="null for an item from the popularity fallback")


class RecommendResponse(ApiModel):
    version: str
    recommendations: list[Recommendation]
    users_without_history: int
    dropped: dict[str, int]
