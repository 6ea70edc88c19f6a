// The small pieces that several sections show.

import { now } from "page/api.js";
import { element } from "page/dom.js";
import { ago } from "page/words.js";

const MAX_BROKEN_LENGTH = 300; // A longer name could take thousands of elements.
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const secondsSince = (time) => (now() - Date.parse(time)) / 1000;
export const exactly = (time) => clock.format(new Date(time));
export const when = (time) =>
  element("time", { datetime: time, title: exactly(time) }, ago(secondsSince(time)));

export const tags = (labels) =>
  labels.flatMap((label) => [" ", element("span", { class: "tag" }, label)]);
export const bar = (label, value, max) => element("progress", { "aria-label": label, value, max });

/** A line that is too long breaks after a slash or a dot, where there is one. */
export const breakable = (name) =>
  name.length > MAX_BROKEN_LENGTH
    ? name
    : name.split(/(?<=[/.])(?!\/)/).map((part) => [part, element("wbr", {})]);

/** The daemon's messages put commands in backticks. */
export const prose = (text) =>
  text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
