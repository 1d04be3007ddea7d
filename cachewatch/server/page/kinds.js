// What the page knows about a kind. A profile has:
//   state(value)     its level, status word and message
//   terms(value)     more words by which search finds it
//   links(value)     the few fields that tie it to other entities, and a `title` if its name is not for people
//   columns          [heading, (value, row) => text or link], after name and status
//   related(row, value, fleet)   [heading, rows] for its own page

import { jobProfile } from "./jobs.js";
import { jujuProfile } from "./juju.js";
import { kubernetesProfile } from "./kubernetes.js";
import { state, text } from "./levels.js";

const FIELDS_LISTED = 4;
const STATE_FIELDS = ["state", "status", "phase"];
const MESSAGE_FIELDS = ["error", "message", "reason"];

const isObject = (value) => value !== null && typeof value === "object";

/** The simple fields of a value, or of its spec and status if it has those, as a record of the store does. */
function scalars(value) {
  if (!isObject(value)) return [["value", text(value)]];
  const parts = isObject(value.spec) ? [value.spec, value.status].filter(isObject) : [value];
  return parts.flatMap(Object.entries).filter(([, field]) => text(field));
}

const firstText = (values) => values.find((value) => value && typeof value === "string");

/** Any kind at all: its state is taken from the fields that usually hold one. */
const GENERIC = {
  state(value) {
    const parts = [value, value?.status];
    const find = (names) => firstText(parts.flatMap((part) => names.map((name) => part?.[name])));
    return state(value?.status?.current ?? find(STATE_FIELDS), find(MESSAGE_FIELDS));
  },
  terms: (value) =>
    scalars(value)
      .slice(0, 20)
      .map(([, field]) => text(field).slice(0, 200)),
  links: () => null,
  columns: [
    [
      "Fields",
      (value) =>
        scalars(value)
          .filter(([name]) => !["name", "model_uuid", ...STATE_FIELDS, ...MESSAGE_FIELDS].includes(name))
          .slice(0, FIELDS_LISTED)
          .map(([name, field]) => `${name}=${field}`)
          .join(", "),
    ],
  ],
  related: () => [],
};

const PROFILES = new Map(Object.entries({ juju: jujuProfile, kubernetes: kubernetesProfile, "": jobProfile }));

export const profileOf = ({ origin, kind }) => ({ ...GENERIC, ...PROFILES.get(origin)?.(kind) });
