// Repeats a refresh while the page is in sight, and shows a notice for as long as one fails.

import { element, find, update } from "page/dom.js";
import { exactly, prose } from "page/parts.js";

// A listing reads every record, so pauses grow with the time that the last refresh took.
const USUAL_PAUSE_FACTOR = 20;
const HURRIED_PAUSE_FACTOR = 3;

const failures = new Map(); // By refresh.
const successes = new Map(); // When each last worked.
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Returns a function that hurries the next refresh. */
export function poll(refresh, { leastMs, mostMs }) {
  let hurry;
  async function repeat() {
    const hurried = new Promise((resolve) => (hurry = resolve));
    const took = document.hidden ? 0 : await attempt(refresh);
    await Promise.race([
      sleep(Math.min(mostMs, Math.max(leastMs, took * USUAL_PAUSE_FACTOR))),
      Promise.all([hurried, sleep(took * HURRIED_PAUSE_FACTOR)]),
    ]);
    repeat();
  }
  repeat();
  document.addEventListener("visibilitychange", () => hurry());
  return () => hurry();
}

/** Returns the milliseconds that it took, or 0 if it failed. */
async function attempt(refresh) {
  const started = performance.now();
  try {
    await refresh();
    failures.delete(refresh);
    successes.set(refresh, Date.now());
    return performance.now() - started;
  } catch (error) {
    failures.set(refresh, { error, succeededAt: successes.get(refresh) });
    return 0;
  } finally {
    showNotice();
  }
}

function showNotice() {
  const [failure] = failures.values();
  document.body.classList.toggle("outdated", Boolean(failure));
  update(find("#notice"), failure && noticeOf(failure));
}

function noticeOf({ error, succeededAt }) {
  const age = succeededAt && `This is how things stood on ${exactly(succeededAt)}. `;
  const retry = error.code !== "unauthorized" && "The page keeps trying.";
  return [element("strong", {}, prose(error.message)), " ", age, retry];
}
