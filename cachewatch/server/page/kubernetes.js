// Kubernetes objects. A custom resource may have any shape, and a source may keep only metadata.

import { age } from "./format.js";
import { list, state, text } from "./levels.js";

const STARTING = ["ContainerCreating", "PodInitializing"];

const condition = (object, type) => list(object.status?.conditions).find((each) => each.type === type);
const containers = (pod) => list(pod.status?.containerStatuses);

function podState(pod) {
  const { phase, reason, message, initContainerStatuses } = pod.status ?? {};
  if (phase === "Failed") return state(reason ?? phase, message, "red");
  if (phase === "Succeeded") return state(phase);
  for (const container of [...list(initContainerStatuses), ...containers(pod)]) {
    const { waiting, terminated } = container.state ?? {};
    if (waiting?.reason && !STARTING.includes(waiting.reason)) return state(waiting.reason, waiting.message, "red");
    if (terminated?.exitCode) return state(terminated.reason ?? "Error", terminated.message, "red");
  }
  const [scheduled, ready] = [condition(pod, "PodScheduled"), condition(pod, "Ready")];
  if (scheduled?.status === "False") return state(scheduled.reason ?? phase, scheduled.message, "yellow");
  if (phase === "Running" && ready?.status === "False") return state("NotReady", ready.message, "yellow");
  return state(phase, message);
}

function workloadState(workload) {
  const { spec, status } = workload;
  if (!status) return state("");
  const wanted = status.desiredNumberScheduled ?? spec?.replicas ?? 0;
  const ready = status.numberReady ?? status.readyReplicas ?? 0;
  const progress = condition(workload, "Progressing");
  if (progress?.status === "False") return state(progress.reason ?? "Stalled", progress.message, "red");
  return state(`${ready}/${wanted} ready`, "", ready < wanted ? "yellow" : "green");
}

function conditionState(object) {
  const failed = condition(object, "Failed");
  if (failed?.status === "True") return state("Failed", failed.message);
  const found = ["Ready", "Available", "Complete", "Established"].map((type) => condition(object, type)).find(Boolean);
  if (!found) return state(object.status?.phase ?? object.status?.state, object.status?.message);
  if (found.status === "True") return state(found.type, "", "green");
  return state(`Not${found.type}`, found.message ?? found.reason, object.kind === "Node" ? "red" : "yellow");
}

const eventState = (event) =>
  state(event.reason, event.message ?? event.note, event.type === "Warning" ? "yellow" : "plain");

const STATES = new Map([
  ["pods", podState],
  ["events", eventState],
  ...["deployments", "statefulsets", "daemonsets", "replicasets"].map((resource) => [resource, workloadState]),
]);

const COLUMNS = new Map(
  Object.entries({
    pods: [
      [
        "Ready",
        (pod) => pod.spec && `${containers(pod).filter((c) => c.ready).length}/${list(pod.spec.containers).length}`,
      ],
      ["Restarts", (pod) => pod.status && containers(pod).reduce((sum, c) => sum + c.restartCount, 0)],
      ["Node", (pod) => text(pod.spec?.nodeName)],
    ],
    services: [
      ["Type", (service) => text(service.spec?.type)],
      ["Cluster IP", (service) => text(service.spec?.clusterIP)],
    ],
    nodes: [["Version", (node) => text(node.status?.nodeInfo?.kubeletVersion)]],
    events: [["Object", (event) => text((event.involvedObject ?? event.regarding)?.name)]],
  }),
);

function related(row, object, fleet) {
  const nearby = new Set([row.scope, fleet.scope(row.scope.source, "")].filter(Boolean));
  const find = (scopes, test) =>
    [...scopes].flatMap((scope) =>
      [...scope.partitions.values()].flatMap((part) => part.sorted().filter((other) => other.links && test(other))),
    );
  const { uid, owners, node } = row.links;
  const below = row.scope.id ? [row.scope] : fleet.scopesOf(row.scope.source);
  return [
    ["Owners", owners.length ? find(nearby, (other) => owners.includes(other.links.uid)) : []],
    ["Node", node ? find(nearby, (other) => other.table.kind === "nodes" && other.name === node) : []],
    ["Owns", find(below, (other) => other.links.owners.includes(uid))],
    ["Pods", row.table.kind === "nodes" ? find(below, (other) => other.links.node === row.name) : []],
    ["Events", uid ? find(below, (other) => other.links.about === uid) : []],
  ];
}

export function kubernetesProfile(kind) {
  const resource = kind.replace(/\.(apps|events\.k8s\.io)$/, "");
  const stateOf = STATES.get(resource) ?? conditionState;
  return {
    state: (object) => (object.metadata.deletionTimestamp ? state("Terminating") : stateOf(object)),
    terms: ({ metadata, spec, status }) => [
      ...Object.entries(metadata.labels ?? {}).map(([name, value]) => `${name}=${value}`),
      text(spec?.nodeName),
      text(status?.podIP),
    ],
    links: (object) => ({
      uid: object.metadata.uid,
      owners: list(object.metadata.ownerReferences).map((owner) => owner.uid),
      node: object.spec?.nodeName,
      about: (object.involvedObject ?? object.regarding)?.uid,
    }),
    columns: [...(COLUMNS.get(resource) ?? []), ["Age", (object) => age(object.metadata.creationTimestamp)]],
    related,
  };
}
