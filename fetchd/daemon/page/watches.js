// The watches, with those that need attention first.

import { activityRow, copyLink, line, reason, tally } from "page/activity.js";
import { find, update } from "page/dom.js";
import { List } from "page/list.js";
import { secondsSince, when } from "page/parts.js";
import { count, duration } from "page/words.js";

const FIRST_ROWS = 8;

const section = find("#watches");
const list = new List(section, rowOf);

export function showWatches(watches) {
  const needsAttention = (watch) => Boolean(watch.error || watch.message);
  section.hidden = !watches.length;
  list.show(
    [...watches].sort((a, b) => needsAttention(b) - needsAttention(a)),
    FIRST_ROWS,
  );
  update(section.querySelector(".summary"), tally(watches.map((watch) => watch.state)));
}

function rowOf(watch) {
  const checks = line(
    watch.checked_at ? ["Last good check ", when(watch.checked_at)] : "No good check yet",
    watch.failures > 0 && ` · ${count(watch.failures, "failure")} in a row`,
    watch.next_at ? ` · next in ${duration(-secondsSince(watch.next_at))}` : " · checking now",
    copyLink(watch.checkpoint),
  );
  const reasons = [watch.error?.detail, watch.message].filter(Boolean);
  const key = JSON.stringify([watch.url, watch.choice, watch.interval_seconds]);
  return activityRow(key, watch.state, watch, checks, reasons.map(reason));
}
