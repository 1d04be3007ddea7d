"""What a command is asked to look at: the arguments and flags that say so, with their completion, and their meaning."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import attrs
import click
import trio

from cachewatch.base import CachewatchError
from cachewatch.cache import Filters, Query

from ._client import DaemonClient, ServerFlags
from ._errors import BadUsage, CommandError
from ._flags import Flag, flag_group
from ._terminal import warn

#: All that the status of a model, or a wait for it to settle, reads.
MODEL_KINDS = ("controller", "model", "application", "unit", "machine", "relation", "annotation")
JUJU_KINDS = (
    *("action", "annotation", "application", "block", "branch", "charm", "controller", "machine", "model", "offer"),
    *("relation", "remote-application", "unit"),
)
_ONLY_MODELS = (("model",), ("models",))
_COMPLETION_PATIENCE = 1.0
_USUAL_RESOURCES = ("configmaps", "daemonsets", "deployments", "events", "namespaces", "nodes", "pods", "services")


def is_usual_kind(word: str) -> bool:
    return any(word.removesuffix("s") == kind.removesuffix("s") for kind in (*JUJU_KINDS, *_USUAL_RESOURCES))


def complete_kind(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return [kind for kind in (*JUJU_KINDS, *_USUAL_RESOURCES) if kind.startswith(start)]


def complete_model(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    """The daemon's models, if it answers at once."""

    async def fetch() -> list[dict[str, Any]]:
        with contextlib.suppress(CommandError, CachewatchError), trio.move_on_after(_COMPLETION_PATIENCE):
            async with DaemonClient(ServerFlags(*map(context.params.get, ServerFlags._fields))) as client:
                return list((await client.get("/v1/entities/model"))["items"])
        return []

    names = {model["name"] for model in trio.run(fetch)}
    return sorted(name for name in names if name.startswith(start) and name.isprintable())


def model_flag(*, required: bool = False) -> Flag:
    help = "A Juju model: [SOURCE:][OWNER/]NAME."
    return click.option("--model", "-m", metavar="MODEL", required=required, shell_complete=complete_model, help=help)


kind_argument = click.argument("kind", shell_complete=complete_kind, help="Such as unit, application, model or pods.")
kinds_argument = click.argument(
    "kind", required=False, shell_complete=complete_kind, help="One kind, or KIND,KIND; by default all."
)
name_argument = click.argument("name", required=False, help="Only the entity of this name.")
namespace_flag = click.option("--namespace", "-n", metavar="NAMESPACE", help="A Kubernetes namespace.")
source_flag = click.option("--source", metavar="NAME", help="Only the source of this name.")
expr_flag = click.option(
    "--expr", metavar="CEL", multiple=True, help="Only entities of which this expression is true. Repeatable."
)
#: Keyword arguments for `select`.
filter_flags = flag_group(
    "filters",
    dict,
    model=model_flag(),
    namespace=namespace_flag,
    labels=click.option(
        "--selector", "-l", "labels", metavar="LABELS", multiple=True, help="Such as app=web,tier!=db."
    ),
    where=click.option(
        "--where",
        metavar="PATH=VALUE",
        multiple=True,
        help="Only entities whose field has this value; also !=. Repeatable.",
    ),
    expr=expr_flag,
    source=source_flag,
)


def selector_flags(kind: Flag) -> Flag:
    """Gives a command its `selector`, from this argument, a name and the filters."""
    return flag_group(
        "selector",
        lambda kind, name, filters, all_namespaces: select(kind, name, all_namespaces=all_namespaces, **filters),
        kind=kind,
        name=name_argument,
        filters=filter_flags,
        all_namespaces=click.option(
            "--all-namespaces", "-A", is_flag=True, help="As in kubectl; here it is the default."
        ),
    )


@attrs.frozen(kw_only=True)
class Selector:
    kinds: tuple[str, ...] = ()
    name: str | None = None
    model: str | None = None
    namespace: str | None = None
    source: str | None = None
    labels: str | None = None
    where: tuple[str, ...] = ()
    expr: tuple[str, ...] = ()

    @property
    def scope(self) -> str | None:
        return self.model or self.namespace

    @property
    def is_of_models(self) -> bool:
        return self.kinds in _ONLY_MODELS

    @property
    def names_juju_kind(self) -> bool:
        return any(re.sub(r"(?<=ch)es$|s$", "", kind) in JUJU_KINDS for kind in self.kinds)

    @property
    def needs_models(self) -> bool:
        """Whether a copy of its kinds must have the models too, which give the scopes their names."""
        return bool(self.kinds and (self.model or self.names_juju_kind))

    def filters(self) -> Filters:
        return Filters(
            source=self.source, scope=self.scope, name=self.name, labels=self.labels, where=self.where, expr=self.expr
        )

    def query(self) -> Query:
        return Query(self.kinds, **self.filters())

    def parameters(self) -> dict[str, Any]:
        """For the HTTP API."""
        return {**self.filters(), "where": list(self.where), "expr": list(self.expr)}

    def describe(self) -> str:
        return self.query().describe()


def select(
    kinds: str | None = None,
    name: str | None = None,
    *,
    model: str | None = None,
    namespace: str | None = None,
    source: str | None = None,
    labels: Sequence[str] = (),
    where: Sequence[str] = (),
    expr: Sequence[str] = (),
    all_namespaces: bool = False,
) -> Selector:
    """From a command's arguments. `kinds` may be a list with commas."""
    namespace = None if all_namespaces else namespace
    given = {"KIND": kinds, "NAME": name, "--model": model, "--namespace": namespace, "--source": source}
    for what, text in given.items():
        # An unset shell variable must not widen the selection to the whole fleet.
        if text is not None and not text.strip(", "):
            raise BadUsage(f"{what} is empty")
    if not all(text.strip() for text in labels):
        raise BadUsage("--selector is empty")
    for text in (*filter(None, given.values()), *labels, *where, *expr):
        if re.search("[\ud800-\udfff]", text):
            raise BadUsage(f"{text} is not valid UTF-8")
    if kinds and "/" in kinds:
        raise BadUsage(f"give the kind and the name apart: {kinds.replace('/', ' ', 1)}")
    if model and namespace:
        raise BadUsage("give either --model or --namespace")
    listed = tuple((kinds or "").lower().replace(",", " ").split())
    if listed in _ONLY_MODELS and name and not model and not namespace:
        model, name = name, None  # so that it may be spelt in every way that a model may
    selector = Selector(
        kinds=listed,
        name=name,
        model=model,
        namespace=namespace,
        source=source,
        labels=",".join(labels) or None,
        where=tuple(where),
        expr=tuple(expr),
    )
    selector.query()
    warn_of_joined("--where", where)
    return selector


def warn_of_joined(flag: str, clauses: Sequence[str]) -> None:
    """kubectl's selectors join clauses with commas. Here a value may hold one, so `a=1,b=2` would match nothing."""
    for clause in clauses:
        if re.search(r"=.*, ?[\w.]+!?=", clause[:1000]):
            warn(f'"{clause}" is read as one field and one value; repeat {flag} to test several')


def one_kind(selector: Selector) -> str:
    if len(selector.kinds) != 1:
        raise BadUsage("give one kind at a time")
    return selector.kinds[0]
