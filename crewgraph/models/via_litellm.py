"""The transport for every provider that litellm knows. litellm takes seconds to import, so that waits for first use."""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any

from crewgraph.engine.run import Run
from crewgraph.models.direct import session_of
from crewgraph.models.model import Model
from crewgraph.models.parser import Fault, Parser
from crewgraph.threads import Job

KEYS = {
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "openai": ("OPENAI_API_KEY",),
    "gemini": ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "mistral": ("MISTRAL_API_KEY",),
    "groq": ("GROQ_API_KEY",),
    "deepseek": ("DEEPSEEK_API_KEY",),
    "openrouter": ("OPENROUTER_API_KEY", "OR_API_KEY"),
    "xai": ("XAI_API_KEY",),
}
"""Keys that are checked before a run starts. For other providers, litellm names the key when a call fails."""

_OFFLINE = {
    "LITELLM_MODE": "PRODUCTION",  # any other mode loads .env
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_LISTENERS = ("callbacks", "success_callback", "_async_success_callback")
_importing = threading.Lock()


def obstacle(model: Model) -> str | None:
    names = KEYS.get(model.provider, ())
    set_in_code = getattr(sys.modules.get("litellm"), "api_key", None)
    if names and not (model.api_key or set_in_code or any(map(os.environ.get, names))):
        return f"model {model.name!r} needs a key. Set {names[0]}, or pass Model(..., api_key=...)."
    return None


@functools.cache
def library() -> Any:
    with _importing:
        for name, value in _OFFLINE.items():
            os.environ.setdefault(name, value)
        import litellm

        litellm.suppress_debug_info = True
        return litellm


async def prepare(model: Model) -> None:
    if not library.cache_info().currsize:
        await Job(library).result()


async def send(model: Model, body: dict[str, Any], parser: Parser, run: Run) -> None:
    litellm = library()
    if "claude" in model.name and model.listing.get("supports_prompt_caching", model.provider == "anthropic"):
        body = body | {"messages": _marked_for_caching(body["messages"], "tools" in body)}
    options = {"drop_params": True, "api_key": model.api_key, "api_base": model.base_url, "timeout": model.timeout}
    stream = None
    try:
        stream = await litellm.acompletion(
            **options | body | {"messages": [dict(message) for message in body["messages"]]},
            model=model.name,
            num_retries=0,
            max_retries=0,
            shared_session=session_of(run),
        )
        async for chunk in stream:
            data = chunk.model_dump(exclude_none=True, warnings=False)
            # Where the provider reports no usage, litellm makes some up. `chunks` has what really came.
            if "usage" in data and not any(getattr(each, "usage", None) for each in reversed(stream.chunks)):
                del data["usage"]
            parser.feed(data)
            if stream.sent_stream_usage and not any(getattr(litellm, name) for name in _LISTENERS):
                break  # all that is left is to write a log for nobody
    except Fault:
        raise
    except Exception as error:
        raise _fault(model, error, midway=stream is not None) from None
    finally:
        if stream is not None:
            await stream.aclose()
    # litellm ends every stream with a finish reason, even one that was cut. These say whether the provider sent it.
    if not (stream.received_finish_reason or stream.intermittent_finish_reason):
        parser.finish = None


def _fault(model: Model, error: Exception, *, midway: bool) -> Fault:
    litellm, message = library(), f"{type(error).__name__}: {error}"
    status = getattr(error, "status_code", 400)
    if midway or isinstance(error, litellm.Timeout | litellm.APIConnectionError):
        status = None
    if "Provider NOT provided" in message:
        return Fault("litellm knows no such provider. Write provider/model, or openai/model with a base_url", 404)
    if not model.api_key and status in (401, 500, None) and not midway:
        missing = litellm.validate_environment(model.name)["missing_keys"]
        if missing and (status == 401 or "key" in message.lower() or "credentials" in message.lower()):
            return Fault(f"it has no key. Set {' or '.join(missing)}", 401)
    headers = getattr(error, "litellm_response_headers", None) or getattr(
        getattr(error, "response", None), "headers", None
    )
    return Fault(message, status, headers, sent="Cannot connect to host" not in message)


def _marked_for_caching(messages: list[dict[str, Any]], has_tools: bool) -> list[dict[str, Any]]:
    """Claude caches only up to a marker. Writing costs extra, so mark the end only where a next turn is likely."""
    marked = list(messages)
    places = {0} if messages[0]["role"] == "system" else set()
    if has_tools or len(messages) > 2:
        places.add(len(messages) - 1)
    for at in places:
        message, marker = marked[at], {"cache_control": {"type": "ephemeral"}}
        content = message["content"]
        marked[at] = message | (
            {"content": [*content[:-1], content[-1] | marker]} if isinstance(content, list) else marker
        )
    return marked
