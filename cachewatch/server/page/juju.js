// Juju's kinds.

import { h } from "./dom.js";
import { list } from "./levels.js";
import { entityAddress } from "./location.js";

const SEVERITY = ["error", "blocked", "maintenance", "waiting", "active", "terminated", "unknown"];

const link = (row, kind, name) => name && h("a", { href: entityAddress({ ...row.key, kind, name }) }, name);
const siblings = (row, kind, test) => row.scope.partitions.get(kind)?.sorted().filter(test) ?? [];
const named = (row, kind, name) => [row.scope.partitions.get(kind)?.rows.get(name)].filter(Boolean);
const hostOf = (id) => id.split("/").slice(0, -2).join("/");

const PROFILES = {
  unit: {
    terms: (unit) => [unit.agent_status.current, unit.public_address, unit.private_address],
    links: (unit) => ({
      application: unit.application,
      machine: unit.machine_id,
      principal: unit.principal,
      workload: unit.workload_status.current,
    }),
    cells: (row) => ({ Machine: link(row, "machine", row.links.machine) }),
    related: (row, unit) => [
      ["Application", named(row, "application", unit.application)],
      ["Machine", named(row, "machine", unit.machine_id)],
      ["Principal", named(row, "unit", unit.principal)],
      ["Subordinates", siblings(row, "unit", (other) => other.links?.principal === row.name)],
    ],
  },
  machine: {
    terms: (machine) => [
      machine.instance_id,
      machine.hostname,
      machine.dns_name,
      ...list(machine.addresses).map((a) => a.value),
    ],
    related: (row) => [
      ["Units", siblings(row, "unit", (unit) => unit.links?.machine === row.name)],
      ["Host", named(row, "machine", hostOf(row.name))],
      ["Containers", siblings(row, "machine", (other) => other.name.includes("/") && hostOf(other.name) === row.name)],
    ],
  },
  application: {
    terms: (application) => [application.charm_url, application.workload_version],
    links: (application) => ({ derived: application.status.current === "unset" }),
    cells: ({ links }) => ({ "Units active": `${links.active ?? 0} of ${links.units ?? 0}` }),
    related: (row) => [
      ["Units", siblings(row, "unit", (unit) => unit.links?.application === row.name)],
      ["Relations", siblings(row, "relation", (relation) => relation.links?.includes(row.name))],
    ],
  },
  relation: {
    links: (relation) => relation.endpoints.map((end) => end.application_name),
    related: (row) => [["Applications", row.links.flatMap((name) => named(row, "application", name))]],
  },
};

export const jujuProfile = (kind) => PROFILES[kind];

/** Count each application's units. One whose charm sets no status takes that of its worst unit, as in Juju. */
export function deriveApplications(model) {
  const severity = (unit) => SEVERITY.indexOf(unit.links.workload) + 1 || SEVERITY.length + 1;
  const tallies = new Map();
  for (const unit of model.partitions.get("unit")?.rows.values() ?? []) {
    if (!unit.links) continue;
    let tally = tallies.get(unit.links.application);
    if (!tally) tallies.set(unit.links.application, (tally = { units: 0, active: 0, worst: unit }));
    tally.units += 1;
    tally.active += unit.level === "green";
    const milder = unit.links.workload === tally.worst.links.workload ? 0 : severity(unit) - severity(tally.worst);
    if (milder < 0 || (milder === 0 && unit.name < tally.worst.name)) tally.worst = unit;
  }
  for (const row of model.partitions.get("application")?.rows.values() ?? []) {
    if (!row.links) continue;
    const { units = 0, active = 0, worst } = tallies.get(row.name) ?? {};
    Object.assign(row.links, { units, active });
    const status = worst?.links.workload ?? "unknown";
    const level = worst?.word === status || worst?.level === "red" ? worst.level : "plain";
    if (row.links.derived) row.setState({ level, status, reason: worst?.message ?? "" });
  }
}
