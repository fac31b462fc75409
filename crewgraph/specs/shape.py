"""The shape of a crew in YAML or in a dict. The published JSON Schema is made from these classes."""

from __future__ import annotations

import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from crewgraph.errors import suggest
from crewgraph.formats.yaml_file import Place


class Shape(BaseModel):
    """Only the keys that were given are passed on, so defaults live in the Python classes alone."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _blank_is_absent(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}
        return {} if given is None else given

    def given(self, *without: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set if name not in without}


def _short(key: str, long: Any) -> BeforeValidator:
    """Lets a bare text stand for a mapping with one key."""
    return BeforeValidator(
        lambda given: given if isinstance(given, dict | None) else {key: given}, json_schema_input_type=str | long
    )


def _listed(item: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda given: [given] if isinstance(given, str) else given,
        json_schema_input_type=str | list[item],
    )


class Code(Shape):
    """Something in Python: `name` in tools.py, `module:name` or `file.py:name`. `with` calls it with arguments."""

    use: Any
    arguments: dict[str, Any] | None = Field(None, alias="with")


Ref = Annotated[Code, _short("use", Code)]
Refs = Annotated[list[Ref], _listed(Ref)]
Names = Annotated[list[str], _listed(str)]
Output = Annotated[Any, Field(description="A type such as int, list[str] or module:Class, or a mapping of fields.")]


class BudgetShape(Shape):
    usd: float | None = None
    tokens: int | None = None
    calls: int | None = None
    tool_calls: int | None = None
    seconds: float | None = None
    warn_at: float | None = None


class PriceShape(Shape):
    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None


class OneModel(Shape):
    """`${NAME}` in name, base_url or api_key is an environment variable."""

    name: Any
    base_url: str | None = None
    api_key: str | None = None
    price: PriceShape | None = None
    max_output_tokens: int | None = None
    context_tokens: int | None = None
    retries: int | None = None
    timeout: float | None = None
    stall_timeout: float | None = None
    rpm: float | None = None
    tpm: float | None = None
    params: dict[str, Any] | None = None


class ModelShape(OneModel):
    fallbacks: list[Annotated[OneModel, _short("name", OneModel)]] | None = None


ModelRef = Annotated[ModelShape, _short("name", ModelShape)]


class DelegationShape(Shape):
    max_depth: int | None = None
    max_calls: int | None = None
    max_parallel: int | None = None
    background: bool | None = None


class NodeShape(Shape):
    description: str | None = None
    budget: BudgetShape | None = None
    middleware: Refs | None = None


class AgentShape(NodeShape):
    role: str | None = Field(None, description="A ready-made role to start from.")
    model: ModelRef | None = None
    instructions: str | None = None
    tools: Refs | None = None
    delegates: Names | None = None
    delegation: DelegationShape | None = None
    output: Output = None


class SupervisorShape(NodeShape):
    model: ModelRef | None = None
    team: Names
    strategy: Literal["plan_and_execute", "round_robin", "dynamic", "magentic"]
    instructions: str | None = None
    handoffs: dict[str, Names] | None = None
    max_turns: int | None = None
    max_replans: int | None = None
    output: Output = None


class LoopShape(Shape):
    body: str
    until: str
    max_rounds: int


class TaskShape(Shape):
    agent: Names | None = Field(None, description="An agent, or several for a manager to choose among.")
    node: Names | None = Field(None, description="A crew, loop, supervisor, function or tool. `a | b` is a pipeline.")
    prompt: str | None = None
    needs: Names | dict[str, str] | None = None
    when: str | None = None
    each: str | None = None
    key: str | None = None
    output: Output = None
    retries: int | None = None
    timeout: float | None = None
    on_error: Literal["fail", "skip", "collect"] | None = None
    budget: BudgetShape | None = None
    context: Literal["outputs", "all", "summary"] | int | None = None
    spread: bool | None = None


class CrewShape(NodeShape):
    tasks: dict[str, TaskShape]
    mode: Literal["parallel", "sequential", "hierarchical"] | None = None
    manager: ModelRef | None = Field(None, description="One of the agents, or a model.")
    concurrency: int | None = None
    output: str | None = None
    max_revisions: int | None = None


class FileShape(CrewShape):
    """A crewgraph crew."""

    model_config = ConfigDict(title="crewgraph crew")

    name: str | None = None
    agents: dict[str, AgentShape] = {}
    crews: dict[str, CrewShape] = {}
    loops: dict[str, LoopShape] = {}
    supervisors: dict[str, SupervisorShape] = {}


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **FileShape.model_json_schema()}


def problems(error: ValidationError, shape: Any) -> Iterator[tuple[Place, str]]:
    """Each mistake once, though pydantic reports it for every member of a union."""
    seen = set()
    for problem in error.errors():
        place = tuple(part for part in problem["loc"] if not ("[" in str(part) or part == "int"))
        path, got = ".".join(map(str, place)) or "the file", problem["input"]
        if problem["type"] == "extra_forbidden":
            keys = _keys(shape, place[:-1])
            text = f"{path} is not a known key.{suggest(str(place[-1]), keys) or ' The keys are ' + ', '.join(keys)}"
        elif problem["type"] == "missing":
            text = f"{path} is missing."
        elif problem["type"] == "string_type" and isinstance(got, dict):
            text = f"{path} must be text. Put quotes around text that starts with a brace or holds a colon."
        elif problem["type"] in ("model_type", "dict_type"):
            text = f"{path} must be a mapping of names to values, but is {got!r:.60}."
        else:
            text = f"{path}: {problem['msg']}, but it is {got!r:.60}."
        if place not in seen:
            seen.add(place)
            yield place, text


def _keys(shape: Any, place: Place) -> list[str]:
    def shape_in(annotation: Any) -> Any:
        if isinstance(annotation, type) and issubclass(annotation, Shape):
            return annotation
        return next(filter(None, map(shape_in, typing.get_args(annotation))), None)

    parts = iter(place)
    for part in parts:
        if part in shape.model_fields:
            annotation = shape.model_fields[part].annotation
            shape = shape_in(annotation) or shape
            if typing.get_origin(annotation) is dict:
                next(parts, None)
    return [field.alias or name for name, field in shape.model_fields.items()]
