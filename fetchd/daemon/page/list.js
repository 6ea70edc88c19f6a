// A section's list. It draws only its first rows, so that its length costs nothing.

import { update } from "page/dom.js";
import { number } from "page/words.js";

const STEP = 200;

export class List {
  #items = [];
  #first = 0;
  #extra = 0;

  constructor(section, rowOf) {
    this.rows = section.querySelector(".items");
    this.more = section.querySelector(".more");
    this.rowOf = rowOf;
    this.more.addEventListener("click", () => this.#showMore());
  }

  /** `first` is how many to draw until more are asked for. */
  show(items, first = STEP) {
    [this.#items, this.#first] = [items, first];
    const hadFocus = this.rows.contains(document.activeElement);
    const shown = items.slice(0, first + this.#extra);
    update(this.rows, shown.map(this.rowOf));
    if (hadFocus && !this.rows.contains(document.activeElement))
      this.rows.focus({ preventScroll: true });
    const left = items.length - shown.length;
    this.more.hidden = !left;
    update(this.more, `Show ${left > STEP ? `${STEP} more of ${number(left)}` : `${left} more`}`);
  }

  shorten() {
    this.#extra = 0;
  }

  #showMore() {
    const firstNew = this.rows.children.length;
    this.#extra += STEP;
    this.show(this.#items, this.#first);
    (this.rows.children[firstNew].querySelector("a") ?? this.rows).focus({ preventScroll: true });
  }
}

/** The items whose lower-case `text` has every word of the query. */
export function matching(items, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return items.filter(({ text }) => words.every((word) => text.includes(word)));
}
