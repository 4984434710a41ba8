// The search box, which the / key reaches from anywhere.

import { ask, type Listed } from "./api.ts";
import { h, show } from "./dom.ts";
import { chartOf, go } from "./route.ts";

const FOUND_MAX = 12;
const TYPING_MS = 60;

export function searchBox(place: HTMLElement) {
  const list = h("ul", { id: "found", role: "listbox", "aria-label": "Series", hidden: true });
  const input = h("input", {
    type: "search",
    role: "combobox",
    placeholder: "Search series  /",
    "aria-label": "Search series",
    "aria-controls": "found",
    "aria-expanded": "false",
    autocomplete: "off",
    spellcheck: "false",
    maxlength: 200,
  });
  let [found, chosen, asking, answered] = [[] as Listed[], 0, new AbortController(), Promise.resolve()];

  function open(isOpen: boolean) {
    list.hidden = !isOpen;
    input.ariaExpanded = `${isOpen}`;
    input.ariaActiveDescendantElement = isOpen ? (list.children[chosen] ?? null) : null;
  }

  function choose(one: Listed | undefined) {
    if (!one) return;
    go(chartOf(one.series));
    input.value = "";
    input.blur();
  }

  function draw(otherwise = "No series matches.") {
    const options = found.map((one, at) =>
      h(
        "li",
        { role: "option", "aria-selected": `${at === chosen}`, onmousedown: () => choose(one) },
        h("b", {}, one.series),
        h("span", {}, one.description),
      ),
    );
    show(list, ...options, !found.length && h("li", { class: "none" }, otherwise));
    open(document.activeElement === input);
  }

  async function look() {
    asking.abort();
    asking = new AbortController();
    const { signal } = asking;
    try {
      await new Promise((resume) => setTimeout(resume, TYPING_MS));
      found = (await ask<{ series: Listed[] }>("series", { search: input.value.trim(), limit: FOUND_MAX }, signal))
        .series;
      chosen = 0;
      draw();
    } catch (error) {
      if (signal.aborted) return;
      found = [];
      draw((error as Error).message);
    }
  }

  for (const event of ["input", "focus"]) input.addEventListener(event, () => (answered = look()));
  input.addEventListener("blur", () => open(false));
  input.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Enter") void answered.then(() => choose(found[chosen]));
    if (event.key === "Escape") input.blur();
    if (step && found.length) {
      event.preventDefault();
      chosen = (chosen + step + found.length) % found.length;
      draw();
    }
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    input.focus();
  });
  show(place, input, list);
}
