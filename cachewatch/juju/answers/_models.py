"""What the controller's facades tell of a model. Whoever asks has read access."""

from cachewatch.cache import REDACTED
from cachewatch.juju.model import Machine, Model, Unit
from cachewatch.juju.views import ModelData

from ._deltas import Json, only_set, plain, settings_of


def cloud_tag(model: Model) -> str:
    """Clients refuse a tag with no name in it."""
    return f"cloud-{model.cloud or 'unknown'}"


def model_listing(model: Model) -> Json:
    owner = f"user-{model.owner or 'admin'}"
    return {"name": model.name, "uuid": model.model_uuid, "type": model.type or "iaas", "owner-tag": owner}


def model_summary(data: ModelData, model: Model) -> Json:
    machines = [machine for machine in data.values(Machine) if machine.life in ("alive", None)]
    cores = sum(hardware.cpu_cores or 0 for machine in machines if (hardware := machine.hardware_characteristics))
    counts = only_set({"machines": len(machines), "cores": cores, "units": len(data.rows(Unit))})
    return _described(data, model) | {
        "user-access": "read",
        "last-connection": None,
        "counts": [{"entity": entity, "count": count} for entity, count in counts.items()],
    }


def model_info(data: ModelData, model: Model, user: str) -> Json:
    return _described(data, model) | {
        "users": [{"model-tag": "", "user": user, "display-name": user, "last-connection": None, "access": "read"}],
        "machines": [_machine(machine) for machine in data.values(Machine)] or None,
        "secret-backends": None,
    }


def model_config(model: Model) -> Json:
    return {"config": {key: {"value": value, "source": "model"} for key, value in settings_of(model).items()}}


def _described(data: ModelData, model: Model) -> Json:
    provider = settings_of(model).get("type")
    return {
        **model_listing(model),
        "controller-uuid": model.controller_uuid or data.controller().uuid or "",
        "is-controller": bool(model.is_controller),
        "cloud-tag": cloud_tag(model),
        **only_set({"provider-type": provider != REDACTED and provider, "cloud-region": model.cloud_region}),
        "life": model.life or "alive",
        "status": {"status": model.status.current, "info": model.status.message, "since": model.status.since},
        "sla": plain(model.sla) or {"level": "", "owner": ""},
        "agent-version": model.version or None,
    }


def _machine(machine: Machine) -> Json:
    keys = {
        "id": machine.id,
        "hardware": plain(machine.hardware_characteristics),
        "instance-id": machine.instance_id,
        "status": machine.agent_status.current,
    }
    found = only_set(keys)
    if "cpu-cores" in found.get("hardware", ()):
        found["hardware"]["cores"] = found["hardware"].pop("cpu-cores")
    return found
