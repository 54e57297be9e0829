"""What the API's requests and responses hold."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from bide.core.interrupts import Interrupt
from bide.core.messages import Part, Usage
from bide.core.protocol import IfBusy
from bide.core.results import RunInfo
from bide.core.transcript import Prompt

T = TypeVar("T")


class _Request(BaseModel):
    # Were a misspelt "arguments" ignored, the call would be approved without its edit.
    model_config = ConfigDict(extra="forbid")


class StartRequest(_Request):
    """`user_id`, `labels`, `context`, `model`, `params` and `prompts` are only for callers who are allowed them."""

    agent: str
    message: str | list[str | Part] | None = None
    id: str | None = Field(default=None, min_length=1, description="Makes the request safe to repeat.")
    session: str | None = Field(default=None, min_length=1)
    if_busy: IfBusy = "fail"
    stream: bool = Field(default=False, description="Give the events' text token by token.")
    user_id: str | None = None
    labels: dict[str, str] | None = None
    context: Any = None
    model: str | list[str] | None = None
    params: dict[str, Any] | None = None
    prompts: list[Prompt] | None = None


class ResumeRequest(_Request):
    value: Any = Field(default=None, description="The answer, if the interrupt has an `answer_schema`.")
    arguments: dict[str, Any] | None = Field(default=None, description="The arguments to change.")


class RejectRequest(_Request):
    reason: str | None = Field(default=None, description="The model is told this.")


class SendRequest(_Request):
    message: str | list[str | Part]


class Identity(BaseModel):
    by: str


class Started(BaseModel):
    id: str
    session: str | None


class OpenInterrupt(Interrupt):
    can_answer: bool


class RunView(RunInfo):
    """A completed run has `content`, `output` and `usage`. A failed or cancelled one has `error`."""

    interrupts: list[OpenInterrupt] = []
    content: str | None = None
    output: Any = None
    usage: Usage | None = None
    error: str | None = None


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="Pass it as `page`, with the same filters. Null on the last page.")


class Problem(BaseModel):
    error: str = Field(description="The name of the error's class.")
    detail: str
