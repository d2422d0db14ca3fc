// Reloads the page of a run in progress, and keeps the reader's place. A page in a file cannot fetch, so it reloads.
"use strict";

(() => {
  const IDLE_SECONDS = 3;
  const ACTIVITIES = ["keydown", "pointerdown", "wheel", "touchmove"];
  const sections = [...document.querySelectorAll("main > section")];
  const controls = [...document.querySelectorAll(".controls [name]")];
  const boxes = () => [...document.querySelectorAll(".turns, .prompt dd")];

  // Scrolling is measured from a section, because what is above it may have grown.
  covey.keep(
    "view",
    () => {
      const top = sections.find((section) => section.getBoundingClientRect().bottom > 0) ?? sections[0];
      return {
        section: scrollY ? top.id : null,
        offset: top.getBoundingClientRect().top,
        boxes: boxes().map((box) => box.scrollTop),
        focus: controls.indexOf(document.activeElement),
      };
    },
    (saved) => {
      boxes().forEach((box, index) => (box.scrollTop = saved.boxes[index] ?? 0));
      controls[saved.focus]?.focus({ preventScroll: true });
      const section = sections.find(({ id }) => id === saved.section);
      const align = () => scrollTo(0, section ? scrollY + section.getBoundingClientRect().top - saved.offset : 0);
      align();
      // Charts change height as they are drawn, so align again after the last one, unless the reader has moved on.
      const drawn = new MutationObserver(() => {
        if (document.body.ariaBusy === "true") return;
        drawn.disconnect();
        align();
      });
      if (document.body.ariaBusy === "true") drawn.observe(document.body, { attributeFilter: ["aria-busy"] });
      for (const activity of ACTIVITIES) addEventListener(activity, () => drawn.disconnect(), { passive: true, once: true });
    },
  );

  const seconds = Number(document.body.dataset.refresh);
  history.scrollRestoration = seconds ? "manual" : "auto";
  if (!seconds) {
    if (history.state) history.replaceState(null, "");
    return;
  }

  const save = () => history.replaceState(covey.state(), "");
  let due = performance.now() + 1000 * seconds;
  for (const activity of [...ACTIVITIES, "pointermove"]) {
    addEventListener(activity, () => (due = Math.max(due, performance.now() + 1000 * IDLE_SECONDS)), { passive: true });
  }
  addEventListener("beforeunload", save); // for a reload by the reader
  const timer = setInterval(() => {
    const isSelecting = getSelection().type === "Range";
    if (performance.now() < due || document.hidden || isSelecting || document.body.ariaBusy === "true") return;
    clearInterval(timer);
    save();
    location.reload();
  }, 250);
})();
