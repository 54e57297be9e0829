"""One adapter per wire API, and the names by which an agent picks one."""

from bide.core.errors import ConfigurationError
from bide.providers.anthropic_messages import AnthropicMessages
from bide.providers.model import Model
from bide.providers.openai_chat import OpenAIChat
from bide.providers.openai_responses import OpenAIResponses

__all__ = ["AnthropicMessages", "Model", "OpenAIChat", "OpenAIResponses", "resolve"]

_ADAPTERS = {adapter.provider: adapter for adapter in (OpenAIResponses, OpenAIChat, AnthropicMessages)}


def resolve(model: str | Model) -> Model:
    """The model that `"provider:ID"` names. Each call makes a new one, with connections of its own."""
    if isinstance(model, Model):
        return model
    prefix, colon, id = model.partition(":") if isinstance(model, str) else ("", "", "")
    adapter = _ADAPTERS.get("".join(prefix.lower().split()))
    if adapter is None or not colon:
        shown = repr(model) if isinstance(model, str) else f"of type {type(model).__name__}"
        choices = ", ".join(f"'{name}:ID'" for name in _ADAPTERS)
        raise ConfigurationError(f"Model {shown} names no provider. Write one of {choices}, or pass a Model.")
    return adapter(id)
