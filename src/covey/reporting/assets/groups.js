// The browser of groups, whose data groups.py makes.
"use strict";

covey.widget("groups", (root, runs) => {
  const { element } = covey;
  const control = (name) => root.querySelector(`[name="${name}"]`);
  const [run, place, varied, sorted, search] = ["run", "place", "varied", "sorted", "search"].map(control);
  let groups = [];

  const ENDINGS = { turns: "hit the turn limit", tokens: "hit the token limit", failed: "environment failed" };
  const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const number = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));
  const signed = (value) => (value > 0 ? "+" : "") + number(value);

  function text(tag, content) {
    const box = element(tag, "text", content);
    box.dir = "auto";
    return box;
  }

  function advantageBar(advantage, widest) {
    const bar = element("span", advantage > 0 ? "up" : "down");
    bar.style.width = `${widest ? (50 * Math.abs(advantage)) / widest : 0}%`;
    return element("div", "bar", bar);
  }

  const figure = (name, value) => element("span", "", element("bdi", "", name), " ", element("b", "", value));
  const rewardFigures = (rewards) => rewards.map(([name, value]) => figure(name, number(value)));
  const holds = (content) => content.toLowerCase().includes(search.value.toLowerCase());
  const textsOf = (messages) => messages.map((message) => message.text);

  /** Lets a keyboard scroll what does not fit. */
  function reachOverflow(parent) {
    for (const box of parent.querySelectorAll(".turns, dd")) if (box.scrollHeight > box.clientHeight) box.tabIndex = 0;
  }

  /** Set left to right whatever their first letter, or a grid could be mirrored. */
  function said(className, messages) {
    return messages.map(({ role, text }) =>
      element("div", `message ${className}`, element("bdi", "role", role), element("pre", "text", text)),
    );
  }

  /** What the model had just been told, its reply, and the answer to that. */
  function turnMessages({ turns, replay: { opening, steps } }, at) {
    const follows = at > 0 && steps[at - 1].number === steps[at].number - 1;
    return [
      ...said("seen", at === 0 ? opening : follows ? steps[at - 1].observation : []),
      ...said("reply", [{ role: "assistant", text: turns[at] }]),
      ...said("answered", steps[at].observation),
    ];
  }

  function turnFigures(step) {
    return [
      element("span", "", "this turn:"),
      step.invalid && element("span", "tag wrong", "invalid action"),
      step.truncated && element("span", "tag cut", "truncated"),
      ...rewardFigures(step.rewards),
      step.advantage !== null && figure("advantage", signed(step.advantage)),
      step.value !== null && figure("value", number(step.value)),
    ].filter(Boolean);
  }

  function turnButton(name, label, arrow, clicked) {
    const button = Object.assign(element("button", "", arrow), { type: "button", name, ariaLabel: label });
    button.addEventListener("click", clicked);
    return button;
  }

  /** An episode a turn at a time, from the first that has the text searched for. */
  function player(response) {
    const { opening, steps } = response.replay;
    if (!steps.length) return [element("div", "turns", ...said("seen", opening))];
    const found = (step, at) => [response.turns[at], ...textsOf(step.observation)].some(holds);
    let at = Math.max(0, steps.findIndex(found));
    const [status, box, figures] = [element("output", ""), element("div", "turns"), element("div", "turn-figures")];
    const back = turnButton("previous-turn", "Previous turn", "←", () => go(-1));
    const forth = turnButton("next-turn", "Next turn", "→", () => go(1));
    function go(by) {
      at = Math.min(Math.max(at + by, 0), steps.length - 1);
      status.textContent = `turn ${steps[at].number} of ${steps.at(-1).number}`;
      back.ariaDisabled = at === 0; // a button that is disabled outright loses the keyboard's focus
      forth.ariaDisabled = at === steps.length - 1;
      box.replaceChildren(...turnMessages(response, at));
      box.scrollTop = 0;
      figures.replaceChildren(...turnFigures(steps[at]));
      if (by) reachOverflow(box.parentNode);
    }
    go(0);
    return [element("div", "player", back, status, forth), box, figures];
  }

  function card(response, widest) {
    const { advantage, range, right, replay, gate } = response;
    const heading = element(
      "header",
      "",
      element("span", "", range ? "mean advantage " : "advantage ", element("b", "", signed(advantage))),
      response.truncated && element("span", "tag cut", "truncated"),
      right !== null && element("span", `tag ${right ? "right" : "wrong"}`, right ? "right" : "wrong"),
    );
    const figures = [...rewardFigures(response.rewards), element("span", "", plural(response.tokens, "token"))];
    if (replay) figures.unshift(element("span", "", "episode:"));
    if (Object.hasOwn(ENDINGS, replay?.ending)) figures.push(element("span", "tag cut", ENDINGS[replay.ending]));
    if (gate !== null) figures.push(figure("baseline", gate ? "critic" : "mean"));
    if (range) figures.push(element("span", "", `token advantages ${signed(range[0])} to ${signed(range[1])}`));
    return element(
      "article",
      replay ? "response played" : "response",
      heading,
      advantageBar(advantage, widest),
      ...(replay ? player(response) : [element("div", "turns", text("pre", response.turns[0]))]),
      element("footer", "", ...figures, ...response.notes.map((note) => element("p", "", note))),
    );
  }

  function promptRows(group) {
    const rows = [["problem", group.problem], ...group.prompt.map((message) => [message.role, message.text])];
    if (group.answer !== null) rows.push(["answer", group.answer]);
    if (group.size > group.responses.length) {
      rows.push(["shown", `the first ${group.responses.length} of ${group.size} responses`]);
    }
    const [problem, ...others] = rows.map(([label, content]) => [element("dt", "", label), text("dd", content)]);
    return [problem, covey.imageRow(group.images, runs[run.selectedIndex].images), ...others].flat();
  }

  function show() {
    const group = groups[place.valueAsNumber];
    const status = group ? `step ${group.step} · group ${place.valueAsNumber + 1} of ${groups.length}` : "No group matches";
    root.querySelector(".controls output").textContent = status;
    place.setAttribute("aria-valuetext", status);
    const responses = [...(group?.responses ?? [])];
    if (sorted.checked) responses.sort((a, b) => b.advantage - a.advantage);
    const widest = Math.max(...responses.map((response) => Math.abs(response.advantage)));
    root.querySelector(".prompt").replaceChildren(...(group ? promptRows(group) : []));
    root.querySelector(".responses").replaceChildren(...responses.map((response) => card(response, widest)));
    reachOverflow(root);
  }

  function matches(group) {
    const told = ({ replay }) => (replay ? [replay.opening, ...replay.steps.map((step) => step.observation)] : []);
    const messages = [...group.prompt, ...group.responses.flatMap(told).flat()];
    const texts = [group.problem, ...textsOf(messages), ...group.responses.flatMap((response) => response.turns)];
    return (group.varied || !varied.checked) && texts.some(holds);
  }

  /** Stays as near as it can to the step that was being shown. */
  function choose() {
    const step = groups[place.valueAsNumber]?.step ?? 0;
    groups = runs[run.selectedIndex].groups.filter(matches);
    const next = groups.findIndex((group) => group.step >= step);
    place.max = Math.max(0, groups.length - 1);
    place.value = next < 0 ? place.max : next;
    show();
  }

  function move(by) {
    place.value = place.valueAsNumber + by;
    show();
  }

  run.append(...runs.map(({ name }) => new Option(name)));
  run.hidden = !document.querySelector("#owners");
  for (const input of [run, varied]) input.addEventListener("change", choose);
  search.addEventListener("input", choose);
  for (const input of [place, sorted]) input.addEventListener("input", show);
  control("previous").addEventListener("click", () => move(-1));
  control("next").addEventListener("click", () => move(1));
  choose();
});
