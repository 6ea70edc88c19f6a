// The row of a pull or a watch: its state, what it asks for, and lines that say how it goes.

import { element } from "page/dom.js";
import { breakable, prose, tags } from "page/parts.js";
import { labelsOf } from "page/words.js";

const TONES = {
  running: "busy",
  done: "good",
  fresh: "good",
  waiting: "warn",
  stale: "warn",
  missing: "warn",
  failed: "bad",
  failing: "bad",
};

export const line = (...parts) => element("p", { class: "faint" }, parts);
export const reason = (text) => element("p", { class: "reason" }, prose(text));
export const copyLink = (id) =>
  id && [
    " · ",
    element(
      "a",
      { href: `#${id}`, class: "id", "data-key": "copy", "aria-label": `Checkpoint ${id}` },
      id,
    ),
  ];

export function activityRow(key, state, { url, choice, is_check: isCheck }, ...lines) {
  const labels = [...labelsOf(choice), isCheck && "by a watch"].filter(Boolean);
  return element(
    "li",
    { "data-key": key, class: `activity ${TONES[state] ?? ""}` },
    element("span", { class: "state" }, state),
    element("p", { class: "source" }, breakable(url), tags(labels)),
    lines,
  );
}

/** Such as "2 running, 1 failed". */
export function tally(states) {
  const amountOf = (state) => states.filter((each) => each === state).length;
  return [...new Set(states)].map((state) => `${amountOf(state)} ${state}`).join(", ");
}
