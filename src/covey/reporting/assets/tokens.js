// Responses coloured by Δlog p, a prompt at a time. Hovering, or the arrow keys, show both models' alternatives.
"use strict";

covey.widget("tokens", (root, { prompts, sources }) => {
  const { element } = covey;
  const HALF_COLOUR = 1; // the |Δlog p| at which a token has half of the full colour
  const [slider, tip] = [root.querySelector("[name=place]"), root.querySelector(".tip")];
  const percent = (p) => (p >= 0.001 ? `${(100 * p).toFixed(1)}%` : `${(100 * p).toPrecision(1)}%`);
  const visible = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");

  function row(heading, ...cells) {
    return element("tr", "", element("th", "", heading), ...cells.map((cell) => element("td", "", cell)));
  }

  function alternative(response, place, side, rank) {
    const [id, text, p] = response[`${side}_top`][place][rank];
    const className = id === response.response_ids[place] ? "own" : "";
    return element("span", className, element("code", "", visible(text)), `  ${percent(p)}`);
  }

  function describe(response, place) {
    const at = (name) => response[name][place];
    const delta = at("delta_logp");
    const ranks = at("base_top").map((_, rank) =>
      row(rank ? "" : "top tokens", ...["base", "tuned"].map((side) => alternative(response, place, side, rank))),
    );
    const table = element(
      "table",
      "",
      row("", element("b", "", "base"), element("b", "", "tuned")),
      row("this token", ...["base_logp", "tuned_logp"].map((name) => percent(Math.exp(at(name))))),
      ...ranks,
      row("entropy", at("base_entropy").toFixed(3), at("tuned_entropy").toFixed(3)),
      row("KL to the other model", at("kl_base_tuned").toFixed(3), at("kl_tuned_base").toFixed(3)),
    );
    const name = element("code", "", visible(at("tokens")) || "part of a character");
    tip.replaceChildren(element("p", "", name, `  Δlog p ${delta < 0 ? "−" : "+"}${Math.abs(delta).toFixed(3)}`), table);
  }

  function choose(span, response, place) {
    root.querySelector(".chosen")?.classList.remove("chosen");
    tip.hidden = !span;
    if (!span) return;
    span.classList.add("chosen");
    describe(response, place);
    const [box, { offsetWidth: width, offsetHeight: height }] = [span.getBoundingClientRect(), tip];
    tip.style.left = `${Math.max(4, Math.min(box.left, document.documentElement.clientWidth - width - 4))}px`;
    tip.style.top = `${box.bottom + height + 8 < innerHeight ? box.bottom + 6 : Math.max(4, box.top - height - 6)}px`;
  }

  function coloured(response) {
    const spans = response.tokens.map((text, place) => {
      const delta = response.delta_logp[place];
      const span = element("span", "token", text.replaceAll("\n", "↵\n"));
      const strength = (70 * Math.abs(delta)) / (Math.abs(delta) + HALF_COLOUR);
      span.style.background = `color-mix(in srgb, var(--series-${delta < 0 ? 3 : 2}) ${strength.toFixed(1)}%, transparent)`;
      span.addEventListener("pointerenter", () => choose(span, response, place));
      return span;
    });
    const text = element("pre", "text tokens");
    for (const span of spans) text.append(span);
    text.tabIndex = 0;
    text.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (event.key === "Escape") choose(null);
      if (!step) return;
      const now = spans.findIndex((span) => span.classList.contains("chosen"));
      const place = Math.max(0, Math.min(now + step, spans.length - 1));
      spans[place]?.scrollIntoView({ block: "nearest" });
      choose(spans[place], response, place);
      event.preventDefault();
    });
    for (const leaving of ["pointerleave", "blur"]) text.addEventListener(leaving, () => choose(null));
    return text;
  }

  function card(response) {
    const tags = response.tags.map(([kind, text]) => element("span", `tag ${kind}`, text));
    const header = element("header", "", element("b", "", response.title), ...tags);
    return element("article", "response", header, element("div", "turns", coloured(response)));
  }

  function show(place) {
    slider.value = place;
    const { id, prompt, images, responses } = prompts[slider.valueAsNumber];
    choose(null);
    root.querySelector("output").textContent = `${slider.valueAsNumber + 1} of ${prompts.length}: ${id}`;
    const words = [element("dt", "", "prompt"), element("dd", "text", prompt)];
    root.querySelector(".prompt").replaceChildren(...covey.imageRow(images, sources), ...words);
    root.querySelector(".responses").replaceChildren(...responses.map(card));
  }

  slider.max = prompts.length - 1;
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  root.querySelector("[name=previous]").addEventListener("click", () => show(slider.valueAsNumber - 1));
  root.querySelector("[name=next]").addEventListener("click", () => show(slider.valueAsNumber + 1));
  show(0);
});
