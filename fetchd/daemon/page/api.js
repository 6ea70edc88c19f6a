// Asks the daemon. Every failure becomes an Error whose message a person can act on.

const key = new URLSearchParams(location.search).get("key");
let clockOffset = 0;

/** The daemon's time in milliseconds, which may differ from this machine's. */
export const now = () => Date.now() + clockOffset;

export async function ask(path, patienceSeconds = 60) {
  const url = key ? `${path}?${new URLSearchParams({ key })}` : path;
  const signal = AbortSignal.timeout(patienceSeconds * 1000);
  let response, text;
  try {
    response = await fetch(url, { signal });
    text = await response.text();
  } catch {
    throw new Error(`The daemon does not answer${signal.aborted ? " in time" : ""}.`);
  }
  const ownType = response.ok ? "application/json" : "application/problem+json";
  if (!response.headers.get("Content-Type")?.startsWith(ownType)) {
    throw new Error(`The daemon does not answer: a proxy replied ${response.status}.`);
  }
  const body = JSON.parse(text);
  if (!response.ok) throw Object.assign(new Error(body.detail), { code: body.code });
  clockOffset = Date.parse(response.headers.get("Date")) - Date.now() || 0;
  return body;
}
