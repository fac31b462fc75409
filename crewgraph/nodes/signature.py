"""What a Python function says about itself: its parameters, their types and its docstring."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from crewgraph.checkpoints.encoding import plain
from crewgraph.engine.context import Context
from crewgraph.engine.typed import ANY, Codec, codec_for
from crewgraph.errors import InvalidValue, UsageError, suggest

_SIMPLE_SCHEMAS = {str: "string", int: "integer", float: "number", bool: "boolean"}


class Signature:
    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):
            raise UsageError(f"{fn!r} has no signature to read. Wrap it in a function of your own.") from None
        inner = fn.func if isinstance(fn, functools.partial) else fn
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        self.types: dict[str, Codec] = {}
        self.required: dict[str, bool] = {}
        self.defaults: dict[str, Any] = {}
        self.fields: dict[str, Any] = {}
        """Parameters whose default is a pydantic `Field`."""
        self.positional: list[str] = []
        self.context: str | None = None
        self.takes_any = False
        self.returns = (
            ANY
            if signature.return_annotation is signature.empty
            else codec_for(_resolve(signature.return_annotation, inner))
        )
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any = True
            elif parameter.kind is not parameter.VAR_POSITIONAL and name not in getattr(fn, "keywords", ()):
                self._add(parameter, inner)

    def _add(self, parameter: inspect.Parameter, fn: Any) -> None:
        name, annotation, default = parameter.name, parameter.annotation, parameter.default
        if parameter.kind is parameter.POSITIONAL_ONLY:
            self.positional.append(name)
        annotation = (
            Any if annotation is parameter.empty else Context if annotation == "Context" else _resolve(annotation, fn)
        )
        if Context in (annotation, *typing.get_args(annotation)) or (name == "ctx" and annotation is Any):
            self.context = name
            return
        if type(default).__name__ == "FieldInfo":
            self.fields[name], annotation = default, Annotated[annotation, default]
            self.required[name] = default.is_required()
        else:
            self.required[name] = default is parameter.empty
            if default is not parameter.empty:
                self.defaults[name] = default
            if default is None and annotation is not Any:
                annotation = typing.Optional[annotation]  # noqa: UP045
        self.types[name] = codec_for(annotation)

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as their types. Raises `InvalidValue` with every problem."""
        checked, problems = {}, []
        for name, value in arguments.items():
            if name in self.types or self.takes_any:
                try:
                    checked[name] = self.types.get(name, ANY).check(value, name)
                except InvalidValue as error:
                    problems.append(str(error))
            else:
                problems.append(f"there is no argument {name!r}.{suggest(name, self.types)}".removesuffix("."))
        problems += [f"{name} is missing" for name, needed in self.required.items() if needed and name not in arguments]
        if problems:
            raise InvalidValue("; ".join(problems))
        for name in self.fields.keys() - checked.keys():
            checked[name] = self.fields[name].get_default(call_default_factory=True)
        return checked

    def schema(self, descriptions: Mapping[str, str]) -> dict[str, Any]:
        properties, definitions = {}, dict[str, Any]()
        for name, codec in self.types.items():
            simple = isinstance(codec.annotation, type) and _SIMPLE_SCHEMAS.get(codec.annotation)
            try:
                schema: dict[str, Any] = {"type": simple} if simple else {} if codec is ANY else dict(codec.schema)
            except InvalidValue as error:
                raise InvalidValue(f"parameter {name!r}: {error}") from None
            definitions |= schema.pop("$defs", {})
            if descriptions.get(name):
                schema["description"] = descriptions[name]
            if isinstance(self.defaults.get(name), str | int | bool):
                schema["default"] = plain(self.defaults[name])
            properties[name] = schema
        required = [name for name, needed in self.required.items() if needed]
        whole = {"type": "object", "properties": properties, "required": required}
        return whole | {"$defs": definitions} if definitions else whole


_by_code: dict[types.CodeType, tuple[tuple[Any, ...], Signature]] = {}


def signature_of(fn: Callable[..., Any]) -> Signature:
    """Closures made by one `def` share their signature, which matters to a graph of 100,000 of them."""
    if type(fn) is not types.FunctionType or fn.__dict__ or fn.__defaults__ or fn.__kwdefaults__:
        return Signature(fn)
    identity = (id(fn.__globals__), fn.__annotations__)
    known = _by_code.get(fn.__code__)
    if known is None or known[0] != identity:
        if len(_by_code) > 4096:
            _by_code.clear()
        known = (identity, Signature(fn))
        if not any(isinstance(annotation, str) and not annotation.islower() for annotation in identity[1].values()):
            _by_code[fn.__code__] = known  # a class named in quotes may be another class next time
    return known[1]


def _resolve(annotation: Any, fn: Any) -> Any:
    """An annotation's type. Names in quotes may belong to any function that is still running."""
    if annotation is None:
        return type(None)
    if isinstance(annotation, type):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    home = getattr(inspect.unwrap(fn), "__globals__", None) or vars(sys.modules[fn.__module__])
    scopes: list[Any] = []
    frame: types.FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is home:
            scopes.append(frame.f_locals)
    try:
        return typing.get_type_hints(holder, home, dict(ChainMap(*scopes)), include_extras=True)["it"]
    except NameError as error:
        raise UsageError(
            f"the annotation {annotation!r} of {getattr(fn, '__name__', fn)} cannot be read: {error}. "
            "Define or import the type above the function, outside `if TYPE_CHECKING`."
        ) from None


def documentation(fn: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description of a function, and of each parameter, from a docstring in any common style."""
    text = inspect.getdoc(fn.func if isinstance(fn, functools.partial) else fn) or ""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    return (parsed.description or "").strip(), {param.arg_name: param.description or "" for param in parsed.params}
