// Paging and searching through a widget's items, one at a time. The group viewer and the token viewer share it.
"use strict";

/**
 * Drives the slider, arrows and search box in `root`, and calls `show(item)`, with undefined if nothing matches.
 *
 * `items()` lists the candidates in order, `texts(item)` lists what to search, and `status(item, n, count)` words the
 * position. `order(item)` is a number that rises along the list. The reader's place is the item that they last moved
 * to. Filtering shows the next match from there and leaves the place alone, so clearing a search returns to it.
 */
covey.pager = (root, { noun, items, texts, order, status, show }) => {
  const control = (name) => root.querySelector(`.controls [name="${name}"]`);
  const [slider, search] = ["place", "search"].map(control);
  let [matches, pattern] = [[], null];

  function display(index) {
    slider.value = index;
    const item = pager.item();
    const text = item ? status(item, slider.valueAsNumber + 1, matches.length) : `No ${noun} matches`;
    root.querySelector(".controls output").textContent = text;
    slider.setAttribute("aria-valuetext", text);
    show(item);
    pager.revealMatches(root);
  }

  function moveTo(index) {
    if (!matches.length) return;
    display(index);
    pager.place = order(pager.item());
  }

  const pager = {
    place: -Infinity,

    item: () => matches[slider.valueAsNumber],

    /** Filters again. A search ignores case, spaces at its ends, and the kind of white space between words. */
    refresh() {
      const words = search.value.split(/\s+/).filter(Boolean);
      const escaped = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
      pattern = words.length ? new RegExp(escaped.join("\\s+"), "giu") : null;
      matches = items().filter((item) => !pattern || texts(item).some(pager.finds));
      const next = matches.findIndex((item) => order(item) >= pager.place);
      slider.max = Math.max(0, matches.length - 1);
      display(next < 0 ? slider.max : next);
    },

    /** Goes to the item with this order, whatever was searched for. */
    open(place) {
      [search.value, pager.place] = ["", place];
      pager.refresh();
    },

    finds: (text) => pattern !== null && text.search(pattern) >= 0,

    /** The [start, end) of each match in a text. */
    spans: (text) => (pattern ? [...text.matchAll(pattern)] : []).map((m) => [m.index, m.index + m[0].length]),

    /** A text as strings and <mark> elements. */
    highlighted(text) {
      let from = 0;
      const parts = pager.spans(text).flatMap(([start, end]) => {
        const before = text.slice(from, start);
        from = end;
        return [before, covey.element("mark", "", text.slice(start, end))];
      });
      return [...parts, text.slice(from)].filter(Boolean);
    },

    /** Scrolls each box to its first match, without scrolling the page. */
    revealMatches(parent) {
      for (const box of parent.querySelectorAll(".turns, dd")) {
        const top = box.querySelector("mark, .found")?.getBoundingClientRect().top;
        if (top !== undefined) box.scrollTop += top - box.getBoundingClientRect().top - box.clientHeight / 2;
      }
    },
  };

  search.addEventListener("input", pager.refresh);
  search.addEventListener("keydown", ({ key, shiftKey, isComposing }) => {
    const next = slider.valueAsNumber + (shiftKey ? -1 : 1);
    if (key === "Enter" && !isComposing) moveTo((next + matches.length) % matches.length);
  });
  slider.addEventListener("input", () => moveTo(slider.valueAsNumber));
  control("previous").addEventListener("click", () => moveTo(slider.valueAsNumber - 1));
  control("next").addEventListener("click", () => moveTo(slider.valueAsNumber + 1));
  document.addEventListener("keydown", (event) => {
    const { top, bottom } = root.getBoundingClientRect();
    const hasOwnArrows = event.target.closest("[type=search], [type=range], select, .table");
    if (!covey.arrow(event) || hasOwnArrows || bottom < 0 || top > innerHeight) return;
    moveTo(slider.valueAsNumber + covey.arrow(event));
    event.preventDefault();
  });
  return pager;
};
