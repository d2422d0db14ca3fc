// Responses coloured by Δlog p, a prompt at a time. Hovering, a tap or the arrow keys show both models' alternatives.
"use strict";

covey.widget("tokens", (root, { prompts, sources, ranked }) => {
  const { element } = covey;
  const HALF_COLOUR = 1; // the |Δlog p| at which a token has half of the full colour
  const SCALE = [-3, -1, -0.3, 0, 0.3, 1, 3];
  const [tip, picker, contexts] = [".tip", "[name=token]", ".contexts"].map((name) => root.querySelector(name));
  const signed = (value, text) => `${value < 0 ? "−" : value > 0 ? "+" : ""}${text}`;
  const pager = covey.pager(root, {
    noun: "prompt",
    items: () => prompts,
    texts: ({ id, prompt, responses }) => [id, prompt, ...responses.map(({ tokens }) => tokens.join(""))],
    order: (prompt) => prompts.indexOf(prompt),
    status: ({ id }, n, count) => `${n} of ${count}: ${id}`,
    show,
  });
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
    placeTip();
  }

  function placeTip() {
    const span = root.querySelector(".chosen");
    if (!span) return;
    const [box, { offsetWidth: width, offsetHeight: height }] = [span.getBoundingClientRect(), tip];
    tip.style.left = `${Math.max(4, Math.min(box.left, document.documentElement.clientWidth - width - 4))}px`;
    tip.style.top = `${box.bottom + height + 8 < innerHeight ? box.bottom + 6 : Math.max(4, box.top - height - 6)}px`;
  }

  function painted(className, text, delta) {
    const span = element("span", className, text);
    const strength = (70 * Math.abs(delta)) / (Math.abs(delta) + HALF_COLOUR);
    span.style.background = `color-mix(in srgb, var(--series-${delta < 0 ? 3 : 2}) ${strength.toFixed(1)}%, transparent)`;
    return span;
  }

  function coloured(response) {
    const matches = pager.spans(response.tokens.join(""));
    let end = 0;
    const spans = response.tokens.map((text, place) => {
      const span = painted("token", text.replaceAll("\n", "↵\n"), response.delta_logp[place]);
      const start = end;
      end += text.length;
      const isPicked = picker.value === String(response.response_ids[place]);
      if (isPicked || matches.some(([from, to]) => from < end && start < to)) span.classList.add("found");
      // A finger enters and leaves within one tap, so only its click counts.
      span.addEventListener("pointerenter", (event) => event.pointerType === "mouse" && choose(span, response, place));
      span.addEventListener("click", () => choose(span, response, place));
      return span;
    });
    const text = element("pre", "text tokens");
    for (const span of spans) text.append(span);
    text.tabIndex = 0;
    text.addEventListener("keydown", (event) => {
      const step = covey.arrow(event);
      if (event.key === "Escape") choose(null);
      if (!step) return;
      const now = spans.findIndex((span) => span.classList.contains("chosen"));
      const place = Math.max(0, Math.min(now + step, spans.length - 1));
      spans[place]?.scrollIntoView({ block: "nearest" });
      choose(spans[place], response, place);
      event.preventDefault();
    });
    text.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && choose(null));
    text.addEventListener("blur", () => choose(null));
    return text;
  }

  function card(response) {
    const tags = response.tags.map(([kind, text]) => element("span", `tag ${kind}`, text));
    const header = element("header", "", element("b", "", response.title), ...tags);
    return element("article", "response", header, element("div", "turns", coloured(response)));
  }

  function show(item) {
    choose(null);
    const words = item && [element("dt", "", "prompt"), element("dd", "text", ...pager.highlighted(item.prompt))];
    root.querySelector(".prompt").replaceChildren(...(item ? [...covey.imageRow(item.images, sources), ...words] : []));
    root.querySelector(".responses").replaceChildren(...(item?.responses ?? []).map(card));
  }

  /** One occurrence of a ranked token among its neighbours. It opens its response, if the page has that. */
  function contextRow({ source, tokens, deltas, at, link }) {
    const spans = tokens.map((text, n) => painted(n === at ? "piece found" : "piece", text.replaceAll("\n", "↵"), deltas[n]));
    const parts = [
      element("b", "", signed(deltas[at], Math.abs(deltas[at]).toFixed(2))),
      element("span", "text", ...spans),
      element("small", "", link ? source : `${source} (only in tokens.jsonl)`),
    ];
    if (!link) return element("div", "context", ...parts);
    const button = Object.assign(element("button", "context", ...parts), { type: "button" });
    button.addEventListener("click", () => {
      const [prompt, response, place] = link;
      pager.open(prompt);
      const text = root.querySelectorAll(".tokens")[response];
      text.focus({ preventScroll: true });
      text.children[place].scrollIntoView({ block: "center" });
      choose(text.children[place], prompts[prompt].responses[response], place);
    });
    return button;
  }

  function showContexts() {
    const token = ranked.find(({ id }) => String(id) === picker.value);
    contexts.hidden = !token;
    if (token) {
      const some = token.contexts.length < token.count ? `${token.contexts.length} of ${token.count}, ` : "";
      const which = ` in context (${some}most ${token.direction} first)`;
      const heading = element("h3", "", element("code", "", visible(token.text)), which);
      contexts.replaceChildren(heading, ...token.contexts.map(contextRow));
    }
    pager.refresh();
  }

  for (const direction of ["raised", "lowered"]) {
    const options = ranked.filter((token) => token.direction === direction).map((t) => new Option(visible(t.text), t.id));
    if (options.length) picker.append(Object.assign(element("optgroup", "", ...options), { label: `Most ${direction}` }));
  }
  picker.hidden = !ranked.length;
  picker.addEventListener("change", showContexts);
  document.addEventListener("covey:pick", ({ detail }) => {
    picker.value = detail;
    showContexts();
    picker.focus({ preventScroll: true });
    root.scrollIntoView();
  });
  document.addEventListener("click", ({ target }) => target.closest(".token, .context") || choose(null));
  document.addEventListener("scroll", placeTip, true);
  root.querySelector(".steps").append(...SCALE.map((delta) => painted("", signed(delta, Math.abs(delta)), delta)));
  pager.refresh();
});
