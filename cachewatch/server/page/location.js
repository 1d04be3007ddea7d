// What is shown is named by the address's fragment, "#/view?parameters", which never reaches a server or a proxy.

export function here() {
  const [, view, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { ...Object.fromEntries(new URLSearchParams(query)), view };
}

export function address({ view = "", ...parameters }) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null)).toString();
  return `#/${view}${query && `?${query.replaceAll("%2F", "/")}`}`;
}

/** The present address with some parameters changed, back on its first page. */
export const amended = (changes) => address({ ...here(), page: null, ...changes });

export const scopeAddress = (source, scope, kind) => address({ view: "browse", source, scope, kind });

export const entityAddress = ({ source, kind, scope, name }) =>
  address({ view: "entity", source, kind, scope: scope || null, name });
