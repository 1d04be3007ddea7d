// Requests to the daemon. The token is kept for this tab only, and travels only in a header.

const STORAGE_KEY = `cachewatch token ${location.pathname}`;

/** A browser may be set to refuse storage; the token then lasts until the page is reloaded. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let token = withStorage((storage) => storage.getItem(STORAGE_KEY));

export const hasToken = () => Boolean(token);

export function setToken(text) {
  token = text;
  withStorage((storage) => (text ? storage.setItem(STORAGE_KEY, text) : storage.removeItem(STORAGE_KEY)));
}

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `the server answered with status ${status}`);
    this.status = status;
    this.code = error?.code;
    this.feeds = error?.feeds ?? [];
  }
}

export async function request(path, signal) {
  const response = await fetch(path, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal,
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not ours
  throw new Refusal(response.status, body?.error);
}
