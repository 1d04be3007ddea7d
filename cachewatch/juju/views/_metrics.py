"""Prometheus series for Juju's entities. But for the per-machine states, they come from kept counts."""

import heapq
from collections import Counter
from collections.abc import Generator, Iterable, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric, UnknownMetricFamily

from cachewatch.cache import Row, State
from cachewatch.juju.model import Application, Machine, Model
from cachewatch.reading import Reader, engine_of

from ._data import (
    MACHINE_COUNTS,
    MACHINE_TROUBLES,
    UNIT_COUNTS,
    UNIT_TROUBLES,
    ModelData,
    SummaryMessage,
    is_juju,
    most_severe,
    walk,
)

Labels = tuple[str, ...]

_MODEL = ("source", "model", "model_uuid")
_APPLICATION = (*_MODEL, "application", "status")
_FAMILIES: dict[str, tuple[str, Labels]] = {
    "juju_cache_models": ("Models.", ("life", "status")),
    "juju_cache_machines": ("Machines and containers.", ("agent_status", "instance_status", "life", "base", "arch")),
    "juju_cache_applications": ("Applications.", ("life",)),
    "juju_cache_units": ("Units.", ("agent_status", "workload_status", "life", "base")),
    "cachewatch_juju_model_status": ("1 for the colour of the model's summary, else 0.", (*_MODEL, "status")),
    "cachewatch_juju_model_stale": ("1 while the model's feed is not live.", _MODEL),
    "cachewatch_juju_application_status": ("1, under the application's status.", _APPLICATION),
    "cachewatch_juju_application_units": ("The application's units with each workload status.", _APPLICATION),
    "cachewatch_juju_unit_trouble": ("1 for a unit in error, failed, lost or blocked.", (*_MODEL, "unit", "status")),
    "cachewatch_juju_machine_trouble": ("1 for a machine that has failed or is down.", (*_MODEL, "machine", "status")),
    "cachewatch_juju_troubles_left_out": ("Units and machines in trouble past the 1,000 that get a series.", _MODEL),
}
_MAX_TROUBLES = 1000
_NEEDED_KINDS = {"model", "application", "unit", "machine"}


def collect_metrics(reader: Reader) -> Iterable[Metric]:
    engine = engine_of(reader)
    with engine.state.lock:
        detailed = {source.name for source in engine.sources if getattr(source, "machine_metrics", False)}
        starts = sum(source.counters["data_starts"] for source in engine.state.sources.values() if is_juju(source))
    scrape = _Scrape(detailed)
    engine.state.in_slices(scrape.steps(engine.state))
    scrape.name_troubles()
    families: list[Metric] = [_gauge(name, *_FAMILIES[name], series) for name, series in scrape.series.items()]
    # It is a counter, but as one the client library would add "_total" to Juju's name for it.
    text = "Attempts to watch or poll models."
    families.append(UnknownMetricFamily("juju_worker_modelcache_watcher_starts", text, value=starts))
    if detailed:
        labels, states = ("hostname", "juju_model", "type"), _machine_states(scrape.machines)
        families.append(_gauge("juju_machine_state", "1 if the machine's agent is started.", labels, states))
    return families


class _Scrape:
    def __init__(self, detailed: set[str]) -> None:
        self.series: dict[str, Counter[Labels]] = {name: Counter() for name in _FAMILIES}
        self.machines: list[tuple[str, list[Row]]] = []
        self._detailed = detailed
        self._troubles: list[tuple[Labels, str, tuple[SummaryMessage, ...]]] = []

    def steps(self, state: State) -> Generator[None, None, None]:
        models = [
            ModelData(source, uuid)
            for source in state.sources.values()
            if is_juju(source) and source.tables.keys() >= _NEEDED_KINDS
            for uuid in sorted(set[str]().union(*(source.tables[kind].partitions for kind in _NEEDED_KINDS)))
        ]
        # A capture of one model's watcher may lack the model itself; what it does hold still counts.
        yield from walk(state, models, self._read, orphans=True)

    def _read(self, data: ModelData, stale: bool) -> None:
        series, units = self.series, data.tally(UNIT_COUNTS)
        place = (data.source.name, data.name, data.uuid)
        series["juju_cache_machines"].update(data.tally(MACHINE_COUNTS))
        series["juju_cache_units"].update(units.by_state)
        series["cachewatch_juju_model_stale"][place] = stale
        for kind, tally in (("machine", MACHINE_TROUBLES), ("unit", UNIT_TROUBLES)):
            if troubles := data.tally(tally).messages:
                self._troubles.append((place, kind, troubles))
        for name, row in data.rows(Application).items():
            workloads: Mapping[str, int] = units.by_application.get(name, {})
            status = row.value.status.current
            status = most_severe(workloads) if status == "unset" else status
            series["juju_cache_applications"][(row.value.life or "unknown",)] += 1
            series["cachewatch_juju_application_status"][*place, name, status] = 1
            for workload, count in workloads.items():
                series["cachewatch_juju_application_units"][*place, name, workload] = count
        if data.row is not None:
            self._read_model(data, data.model, place)

    def name_troubles(self) -> None:
        """The blocked come last, and models take turns, so that one's storm does not hide another's failure."""
        left_out = self.series["cachewatch_juju_troubles_left_out"]
        for place, _, troubles in self._troubles:
            left_out[place] += len(troubles)
        ranked = (
            (each.status == "blocked", turn, place, kind, each.agent, each.status)
            for place, kind, troubles in self._troubles
            for turn, each in enumerate(heapq.nsmallest(_MAX_TROUBLES, troubles, lambda each: each.status == "blocked"))
        )
        for _, _, place, kind, name, status in heapq.nsmallest(_MAX_TROUBLES, ranked):
            self.series[f"cachewatch_juju_{kind}_trouble"][*place, name, status] = 1
            left_out[place] -= 1

    def _read_model(self, data: ModelData, model: Model, place: Labels) -> None:
        self.series["juju_cache_models"][model.life or "unknown", model.status.current] += 1
        current = data.troubles().colour()
        for each in ("green", "yellow", "red"):
            self.series["cachewatch_juju_model_status"][*place, each] = each == current
        if data.source.name in self._detailed:
            self.machines.append((model.name, list(data.rows(Machine).values())))


def _machine_states(models: list[tuple[str, list[Row]]]) -> dict[Labels, int]:
    states: dict[Labels, int] = {}
    for model_name, rows in models:
        for row in rows:
            machine: Machine = row.value
            if hostname := machine.hostname or machine.instance_id:
                labels = (hostname, model_name, _machine_type(machine))
                # Prometheus refuses a series twice, so of two machines with the same labels the worse one shows.
                states[labels] = min(states.get(labels, 1), machine.agent_status.current == "started")
    return states


def _machine_type(machine: Machine) -> str:
    if "/" in machine.id:
        return machine.id.split("/")[-2]
    hardware = machine.hardware_characteristics
    return "kvm" if hardware and hardware.virt_type in ("kvm", "virtual-machine") else "metal"


def _gauge(name: str, text: str, labels: Labels, series: Mapping[Labels, int]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=labels)
    for values, count in series.items():
        family.add_metric(values, count)
    return family
