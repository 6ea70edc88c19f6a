// The cache's use against its limit, and what the mirror has saved.

import { element, find, update } from "page/dom.js";
import { bar } from "page/parts.js";
import { count, size } from "page/words.js";

export function showUse({ checkpoints, total_bytes: total, limit_bytes: limit }) {
  const isOver = total > limit;
  find("#use").className = isOver ? "warn" : "";
  update(
    find("#use"),
    element(
      "p",
      {},
      `${count(checkpoints.length, "checkpoint")}, `,
      element("strong", {}, size(total)),
      ` of ${size(limit)}`,
      isOver && ", over the limit",
    ),
    bar("Cache use", total, limit || 1),
  );
}

export function showMirror({ hits, misses, saved_bytes: saved }) {
  find("#mirror").hidden = !(hits || misses);
  update(
    find("#mirror .summary"),
    `${count(hits, "hit")}, ${count(misses, "miss", "es")}, `,
    `${size(saved)} saved since the daemon started`,
  );
}
