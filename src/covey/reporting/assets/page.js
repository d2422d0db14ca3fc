// What every script on a page shares. Text reaches the document only as text nodes, never as markup.
"use strict";

const covey = {
  /** The JSON that was embedded in an element. */
  data: (parent) => JSON.parse(parent.querySelector(":scope > script").textContent),

  /** Children are nodes or strings. Any that is null or false is left out. */
  element(tag, className, ...children) {
    const element = document.createElement(tag);
    element.className = className;
    element.append(...children.filter((child) => child !== null && child !== false));
    return element;
  },

  /** A prompt's row of images, if it has any. Each has a place in `sources`, unless the page lacks it. */
  imageRow(images, sources) {
    if (!images) return [];
    const shown = images.places.flatMap((place, at) => {
      const alt = `Image ${at + 1} of the prompt`;
      return place === null ? [] : [Object.assign(new Image(), { src: sources[place], alt, title: alt })];
    });
    const lacking = images.count > shown.length && `${images.count - shown.length} of ${images.count} not shown`;
    return [covey.element("dt", "", images.count > 1 ? "images" : "image"), covey.element("dd", "images", ...shown, lacking)];
  },

  /** A colour of the present theme. */
  themed: (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim(),

  /** The CSS variable of the nth series' colour. */
  series: (place) => `series-${place % 10}`,

  /** Calls `start(element, data)` for each widget of this name. */
  widget(name, start) {
    for (const element of document.querySelectorAll(`[data-widget="${name}"]`)) start(element, covey.data(element));
  },

  /** -1 for the left arrow key and 1 for the right. It is 0 for other keys, shortcuts and keys already handled. */
  arrow(event) {
    const isTaken = event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
    return isTaken ? 0 : ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0);
  },

  savers: {},

  /** Carries a part of the reader's state across a refresh. `restore` gets what `save` returned before it. */
  keep(name, save, restore) {
    covey.savers[name] = save;
    if (history.state?.[name]) restore(history.state[name]);
  },

  state: () => Object.fromEntries(Object.entries(covey.savers).map(([name, save]) => [name, save()])),

  /** Makes a button a switch. */
  toggle(button, changed) {
    button.addEventListener("click", () => {
      const on = button.getAttribute("aria-pressed") !== "true";
      button.setAttribute("aria-pressed", on);
      changed(on);
    });
  },
};

for (const swatch of document.querySelectorAll("[data-owner]")) {
  swatch.style.background = `var(--${covey.series(swatch.dataset.owner)})`;
}

covey.keep(
  "unfolded",
  () => [...document.querySelectorAll("details[open]")].map((details) => details.parentNode.id),
  (ids) => ids.forEach((id) => document.querySelector(`#${id} > details`)?.setAttribute("open", "")),
);

for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", () => document.querySelector(`${link.hash} > details`)?.setAttribute("open", ""));
}
