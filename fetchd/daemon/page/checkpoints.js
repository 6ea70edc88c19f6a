// The list of checkpoints, with its filter and its sort.

import { element, find, update } from "page/dom.js";
import { List, matching } from "page/list.js";
import { breakable, prose, tags, when } from "page/parts.js";
import { count, labelsOf, number, size } from "page/words.js";
import { openId } from "page/route.js";

const byName = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = {
  "Last used": (a, b) => Date.parse(b.last_used) - Date.parse(a.last_used),
  Newest: (a, b) => Date.parse(b.created_at) - Date.parse(a.created_at),
  Largest: (a, b) => b.size - a.size,
  "Most tensors": (a, b) => b.tensor_count - a.tensor_count,
  Name: (a, b) => byName(a.source, b.source),
};

const section = find("#checkpoints");
const [filter, order, empty] = ["input", "select", ".empty"].map((each) =>
  section.querySelector(each),
);
const list = new List(section, rowOf);
let all = null; // Until the first listing comes.

export const tagsOf = (checkpoint) =>
  [
    ...labelsOf(checkpoint),
    checkpoint.pinned && "pinned",
    !checkpoint.current && "old version",
  ].filter(Boolean);

export function showCheckpoints(checkpoints) {
  const textOf = (each) =>
    [each.source, each.id, each.commit, each.format, each.source_format, ...tagsOf(each)].join(" ");
  all = checkpoints.map((each) => ({ ...each, text: textOf(each).toLowerCase() }));
  redraw();
}

export function redraw() {
  if (!all) return;
  const shown = matching(all, filter.value).sort(ORDERS[order.value]);
  list.show(shown);
  update(
    section.querySelector(".summary"),
    shown.length < all.length && `${number(shown.length)} of ${number(all.length)}`,
  );
  empty.hidden = shown.length > 0;
  update(
    empty,
    all.length
      ? "No checkpoint matches the filter."
      : prose("Nothing is cached yet. Try `fetchd pull --detach URL`."),
  );
}

/** Its link if that is drawn, and otherwise the list. */
export const placeOf = (id) => list.rows.querySelector(`[data-key="${id}"] a`) ?? list.rows;

function rowOf(checkpoint) {
  const { id, tensor_count: tensors } = checkpoint;
  const link = {
    href: `#${id}`,
    "aria-current": id === openId() && "true",
    "aria-describedby": `about-${id}`,
  };
  return element(
    "li",
    { "data-key": id, class: "checkpoint" },
    element("a", link, breakable(checkpoint.source)),
    element(
      "p",
      { id: `about-${id}`, class: "about" },
      element("span", { class: "id" }, id),
      tags(tagsOf(checkpoint)),
    ),
    element(
      "p",
      { class: "figures" },
      element("span", {}, tensors ? count(tensors, "tensor") : "no tensors"),
      element("span", {}, size(checkpoint.size)),
      element("span", {}, "used ", when(checkpoint.last_used)),
    ),
  );
}

order.append(...Object.keys(ORDERS).map((name) => new Option(name)));
section.querySelector(".controls").addEventListener("input", () => {
  list.shorten();
  redraw();
});
