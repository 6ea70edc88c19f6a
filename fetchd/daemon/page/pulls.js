// The pulls: those that run, then those that went wrong, then the rest with the newest first.

import { activityRow, copyLink, line, reason, tally } from "page/activity.js";
import { find, update } from "page/dom.js";
import { List } from "page/list.js";
import { bar, when } from "page/parts.js";
import { duration, size } from "page/words.js";

const FIRST_PROBLEMS = 5;
const FIRST_OTHERS = 3;
const RATE_SAMPLES = 6;

const section = find("#pulls");
const list = new List(section, rowOf);
let samples = new Map(); // The last few counts of each running pull.

export function showPulls(reports) {
  const running = reports.filter((pull) => pull.state === "running");
  samples = new Map(running.map((pull) => [pull.id, sampled(pull)]));
  const pulls = reports
    .filter((pull) => !isRoutine(pull))
    .map((pull) => ({ ...pull, state: stateOf(pull) }))
    .sort((a, b) => rank(a) - rank(b));
  section.hidden = !pulls.length;
  const problems = Math.min(FIRST_PROBLEMS, pulls.filter(isOpenProblem).length);
  list.show(pulls, running.length + problems + FIRST_OTHERS);
  const notable = pulls.filter((pull) => !pull.ended_at || isOpenProblem(pull));
  update(section.querySelector(".summary"), tally(notable.map((pull) => pull.state)));
}

function stateOf({ state, outcome, message }) {
  if (state === "running" && message) return "waiting";
  return outcome === "stale" ? "stale" : state;
}

const isOpenProblem = (pull) => ["failed", "stale"].includes(pull.state) && !pull.is_mended;

// Until a check downloads something, its watch's row says all that there is to say.
const isRoutine = (pull) => pull.is_check && !pull.ended_at && !pull.completed_bytes;

function rank(pull) {
  if (pull.ended_at) return isOpenProblem(pull) ? 1 : 3;
  return pull.state === "queued" ? 2 : 0;
}

function rowOf(pull) {
  const reasons = [pull.message, ...pull.warnings, pull.error?.detail].filter(Boolean);
  return activityRow(
    pull.id,
    pull.state,
    pull,
    pull.ended_at ? ending(pull) : progress(pull),
    reasons.map(reason),
  );
}

function ending(pull) {
  const seconds = (Date.parse(pull.ended_at) - Date.parse(pull.submitted_at)) / 1000;
  const result = {
    downloaded: `downloaded ${size(pull.downloaded_bytes)}`,
    "up to date": "up to date",
  }[pull.outcome];
  return line(
    ["Ended ", when(pull.ended_at), seconds > 1 && ` · took ${duration(seconds)}`],
    result && ` · ${result}`,
    pull.is_mended && " · a later pull succeeded",
    copyLink(pull.checkpoint),
  );
}

function progress({
  id,
  state,
  completed_bytes: done,
  total_bytes: total,
  submitted_at: submitted,
}) {
  if (state === "queued") return line("Asked for ", when(submitted));
  const rate = state === "running" && rateOf(samples.get(id));
  const pace = rate > 0 && [
    ` · ${size(rate)}/s`,
    total > done && ` · ${duration((total - done) / rate)} left`,
  ];
  return [
    bar("Progress", total ? done : null, total),
    line(size(done), total > 0 && ` of ${size(total)}`, pace),
  ];
}

function sampled(pull) {
  const sample = { seconds: performance.now() / 1000, bytes: pull.completed_bytes };
  return [...(samples.get(pull.id) ?? []), sample].slice(-RATE_SAMPLES);
}

const rateOf = (seen) =>
  (seen.at(-1).bytes - seen[0].bytes) / (seen.at(-1).seconds - seen[0].seconds);
