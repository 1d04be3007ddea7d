"""The columns of records."""

from cachewatch.cache import Columns, FieldColumn

JOB_KINDS = ("job", "job-history")
#: The store's own, and the steps of a job on its way. What people want to hear of is its arrival in the history.
BOOKKEEPING_KINDS = ("job", "pool-tree", "occurrence")

# A finished job has all its facts in its spec; one under way has some in its status.
_JOB_FACTS = (
    FieldColumn("Subject", ("spec.subject",), wide=True),
    FieldColumn("Action", ("spec.action",), wide=True),
    FieldColumn("Trigger", ("spec.origin.trigger", "spec.trigger"), wide=True),
    FieldColumn("Progress", ("status.progress",), wide=True),
    FieldColumn("Finished", ("status.finished_at", "spec.finished_at"), "age", wide=True),
)


def record_columns(kind: str) -> Columns:
    return Columns.of_fields(
        [
            FieldColumn("State", ("status.state", "spec.state"), "status"),
            *(_JOB_FACTS if kind in JOB_KINDS else [FieldColumn("Spec", ("spec",), wide=True)]),
            FieldColumn("Generation", ("generation",)),
            FieldColumn("Age", ("created_at",), "age"),
            FieldColumn("Message", ("status.error", "status.message", "spec.message")),
        ]
    )
