// Kubernetes objects. A custom resource may have any shape, and a source may keep only metadata.

import { list, text } from "./levels.js";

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

export function kubernetesProfile() {
  return {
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
    related,
  };
}
