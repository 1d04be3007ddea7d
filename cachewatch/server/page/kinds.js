// How the entities of a kind are found and tied together. Columns and health come from the daemon. A profile has:
//   terms(value)     more words by which search finds it
//   links(value)     the few fields that tie it to other entities, and a `title` if its name is not for people
//   cells(row)       by heading, what only the page can make: links, and counts of other entities
//   related(row, value, fleet)   [heading, rows] for its own page

import { jobProfile } from "./jobs.js";
import { jujuProfile } from "./juju.js";
import { kubernetesProfile } from "./kubernetes.js";
import { text } from "./levels.js";

const isObject = (value) => value !== null && typeof value === "object";

/** The simple fields of a value, or of its spec and status if it has those, as a record of the store does. */
function scalars(value) {
  if (!isObject(value)) return [["value", text(value)]];
  const parts = isObject(value.spec) ? [value.spec, value.status].filter(isObject) : [value];
  return parts.flatMap(Object.entries).filter(([, field]) => text(field));
}

const GENERIC = {
  terms: (value) =>
    scalars(value)
      .slice(0, 20)
      .map(([, field]) => text(field).slice(0, 200)),
  links: () => null,
  cells: () => ({}),
  related: () => [],
};

const PROFILES = new Map(Object.entries({ juju: jujuProfile, kubernetes: kubernetesProfile, "": jobProfile }));

export const profileOf = ({ origin, kind }) => ({ ...GENERIC, ...PROFILES.get(origin)?.(kind) });
