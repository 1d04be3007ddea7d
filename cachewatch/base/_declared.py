"""A setting is declared once: as an annotated parameter, or a key of a `TypedDict`.

`@checked` holds Python callers to the annotations, and the daemon reads its config file by the same ones. msgspec
judges each value. Lists and tables are walked here, so that an error names its key and speaks plainly.
"""

import functools
import inspect
import json
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar, get_args, get_origin

from ._errors import ConfigError, suggest
from ._settings import check_path, check_size, one_of, parse_duration

P = ParamSpec("P")
T = TypeVar("T")


class Rule(NamedTuple):
    """What a type alone can't say, given as `Annotated[type, Rule(...)]`."""

    #: In words, for the message.
    expected: str = ""
    #: The bounds of a number, or the least length of a text or list.
    least: int | None = None
    most: int | None = None
    #: What the whole of a text must match.
    pattern: str | None = None
    #: A function of (value, setting) that raises `ConfigError`. It judges in place of the type.
    check: Callable[[Any, str], object] | None = None
    #: For a mapping: the function or class whose parameters are its keys.
    keys: Any = None
    #: Never shown in a message, and never taken from a config file.
    secret: bool = False
    #: What a text in a config file stands for, given the function that makes a path of one.
    from_file: Callable[[str, Callable[[str], object]], object] | None = None
    #: What an argument from Python stands for, where more is taken than the type says.
    from_python: Callable[[Any], object] | None = None


Duration: TypeAlias = Annotated[float | str | timedelta, Rule(check=parse_duration)]
#: A duration that may be zero.
Delay: TypeAlias = Annotated[float | str | timedelta, Rule(check=functools.partial(parse_duration, allow_zero=True))]
Size: TypeAlias = Annotated[int | str, Rule(check=check_size)]
Count: TypeAlias = Annotated[int, Rule(least=1)]
_TEXT = Rule("a string that is not empty", pattern=r"[^\0]+")
Text: TypeAlias = Annotated[str, _TEXT]
Secret: TypeAlias = Annotated[str, _TEXT._replace(secret=True)]
Texts: TypeAlias = Annotated[Iterable[Text], Rule("a list of one or more strings", least=1)]
#: In a config file it starts from the file's directory, and under a key that ends in `_file` it must be readable.
PathLike: TypeAlias = str | os.PathLike[str]
#: A bare name is looked up on PATH.
Program: TypeAlias = Annotated[
    PathLike | None,
    Rule(from_file=lambda text, path: str(path(text)) if "/" in text else text, from_python=lambda path: path or None),
]

REQUIRED: Any = inspect.Parameter.empty
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


class Declared(NamedTuple):
    hint: Any
    #: `REQUIRED`, or None if it is not known.
    default: Any = None
    #: The function or class whose docstring has its meaning, under `Args:`.
    by: Any = None


@functools.cache
def declared(declaration: Any) -> Mapping[str, Declared]:
    """The settings of a function, class or `TypedDict`, with those of its `**options: Unpack[...]`."""
    if typing.is_typeddict(declaration):
        hints = typing.get_type_hints(declaration, include_extras=True)
        return {
            key: Declared(hint, REQUIRED if key in declaration.__required_keys__ else None, declaration)
            for key, hint in hints.items()
        }
    if inspect.isclass(declaration) and inspect.isfunction(declaration.__init__):
        return {
            name: each._replace(by=declaration) if each.by is declaration.__init__ else each
            for name, each in declared(declaration.__init__).items()
        }
    scope = vars(inspect.getmodule(declaration))
    found: dict[str, Declared] = {}
    for name, parameter in inspect.signature(declaration).parameters.items():
        hint = _resolve(parameter.annotation, scope)
        if get_origin(hint) is typing.Unpack:
            found |= declared(get_args(hint)[0])
        elif name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found[name] = Declared(hint, parameter.default, declaration)
    return found


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    try:
        return eval(annotation, scope) if isinstance(annotation, str) else annotation
    except NameError:  # a class that is imported only for type checkers
        return object


class Form(NamedTuple):
    """One member of a union."""

    shape: Literal["none", "value", "path", "function", "list", "table", "object"]
    hint: Any
    rule: Rule


def forms(hint: Any, rule: Rule | None = None) -> list[Form]:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin is typing.Required:
        return forms(arguments[0], rule)
    if origin is Annotated:
        return forms(arguments[0], arguments[-1])
    rule = rule or Rule()
    if rule.check:
        return [Form("value", hint, rule)]
    if origin in (typing.Union, types.UnionType):
        is_path = os.PathLike[str] in arguments
        return [form for each in arguments if not (is_path and each is str) for form in forms(each, rule)]
    if origin in (Iterable, Collection, Sequence):
        return [Form("list", arguments[0], rule)]
    if typing.is_typeddict(hint):
        return [Form("table", Any, rule._replace(keys=hint))]
    if origin is Mapping:
        return [Form("table", arguments[1], rule)]
    if origin is Literal or origin in _WORDS:
        return [Form("value", hint, rule)]
    shapes: dict[Any, Any] = {types.NoneType: "none", os.PathLike: "path", Callable: "function"}
    return [Form(shapes.get(origin, "object"), hint, rule)]


class Checker:
    """Checks values from Python, and gives them back with each list as a tuple. Objects are left to their takers."""

    def check(self, hint: Any, value: Any, key: str) -> Any:
        choices = self.forms(hint)
        if isinstance(value, type) and any(each.hint is type for each in choices):
            return value
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        shape = "none" if value is None else "table" if isinstance(value, Mapping) else "list" if is_list else "value"
        takes_table = any(each.shape == "table" for each in choices)
        if shape == "table" and not takes_table and any(map(self.takes_keys_for_list, choices)):
            shape = "list"
        for wanted in (shape, "object", "value", "path", "function"):
            if form := next((each for each in choices if each.shape == wanted), None):
                return self.read(form, value, key)
        raise self.refusal(choices[0], value, key)

    def takes_keys_for_list(self, form: Form) -> bool:
        """A mapping is an iterable of its keys, unless it could be meant as one item."""
        return form.shape == "list" and all(each.shape != "table" for each in forms(form.hint))

    def forms(self, hint: Any) -> list[Form]:
        return forms(hint)

    def read(self, form: Form, value: Any, key: str) -> Any:
        match form.shape:
            case "value" if form.rule.check:
                form.rule.check(value, key)
            case "value" if not _fits(form, value):
                raise self.refusal(form, value, key)
            case "function" if not callable(value):
                raise self.refusal(form, value, key)
            case "path":
                check_path(value, key)
            case "list":
                value = tuple(self.check(form.hint, each, self.item_key(key, n, each)) for n, each in enumerate(value))
                if len(value) < (form.rule.least or 0):
                    raise self.refusal(form, value, key)
            case "table" if form.rule.keys:
                return self.table(declared(form.rule.keys), value, key)
            case "table":
                return {name: self.check(form.hint, each, join_keys(key, name)) for name, each in value.items()}
        return value

    def table(self, known: Mapping[str, Declared], given: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Absent keys are left out, so that their defaults apply."""
        self.refuse_unknown(known, given, key)
        for name, each in known.items():
            if each.default is REQUIRED and name not in given:
                raise ConfigError(key, f'the key "{name}" is missing')
        return {name: self.check(known[name].hint, value, join_keys(key, name)) for name, value in given.items()}

    def refuse_unknown(self, known: Collection[str], given: Iterable[str], key: str) -> None:
        for name in given:
            if name not in known:
                hint = suggest(str(name).lower().replace("-", "_"), known) or f"; expected one of {', '.join(known)}"
                raise ConfigError(join_keys(key, name), f"unknown key{hint}")

    def item_key(self, key: str, number: int, item: object) -> str:
        return f"{key}[{number}]" if isinstance(item, Mapping) else key

    def refusal(self, form: Form, value: object, key: str) -> ConfigError:
        problem = f"expected {form.rule.expected or _expected(form, value)}"
        if not form.rule.secret:
            problem += f", got {_describe(value)}"
        if get_origin(form.hint) is Literal and isinstance(value, str):
            problem += suggest(value, get_args(form.hint))
        return ConfigError(key, problem)


def _fits(form: Form, value: object) -> bool:
    import msgspec  # `--help` has no need of it

    hint, rule = form.hint, form.rule
    if hint is str:
        hint = Annotated[str, msgspec.Meta(min_length=rule.least, pattern=rule.pattern and rf"\A(?:{rule.pattern})\Z")]
    elif hint in (int, float):
        hint = Annotated[hint, msgspec.Meta(ge=rule.least, le=rule.most)]
    try:
        msgspec.convert(float(value) if isinstance(value, float) else value, hint)  # numpy's are a subclass
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def _expected(form: Form, value: object) -> str:
    if form.shape != "value":
        return f"a {form.shape}"
    if get_origin(form.hint) is Literal:
        return one_of(get_args(form.hint))
    least, most = form.rule.least, form.rule.most
    if least is not None and type(value) is form.hint:
        return f"{least} or more" if most is None else f"{least} to {most}"
    quotes = " in quotes" if form.hint is str else ", without quotes" if isinstance(value, str) else ""
    return _WORDS[form.hint] + quotes


def _describe(value: object) -> str:
    """What a list or table holds is not shown, since it may be a secret."""
    if isinstance(value, Mapping):
        return "a table"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    if isinstance(value, int) and value.bit_length() > 64:
        return "a huge number"
    return (json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value))[:80]


def join_keys(table: str, name: object) -> str:
    """A dotted key, as TOML spells it."""
    spelled = str(name) if re.fullmatch(r"[\w-]+", str(name)) else json.dumps(str(name))
    return f"{table}.{spelled}" if table else spelled


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Check each argument by its annotation, and raise `ConfigError` for a bad one."""
    parameters = inspect.signature(function).parameters.values()
    by_place = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    takes_any = any(each.kind is each.VAR_KEYWORD and each.annotation in (Any, "Any") for each in parameters)

    def check(name: str, value: Any) -> Any:
        if (known := declared(function).get(name)) is None:
            return value
        convert = forms(known.hint)[0].rule.from_python
        return Checker().check(known.hint, convert(value) if convert else value, name.removesuffix("_"))

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        for name in () if takes_any else keywords.keys() - declared(function).keys():
            hint = suggest(name, declared(function))
            raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {name!r}{hint}")
        placed: Any = (*map(check, by_place, arguments), *arguments[len(by_place) :])
        return function(*placed, **{name: check(name, value) for name, value in keywords.items()})

    return call
