// The instances that share the series, and the ways to move them.

import { ask, every, type Parameters } from "./api.ts";
import { badge, h, show, type Tone, table, update } from "./dom.ts";
import { count } from "./format.ts";

interface Instance extends Record<"rate" | "pending", number | null> {
  instance: string;
  state: string;
  http: string | null;
  share: string[];
}

type Move = Record<"match" | "from" | "to", string> & { rate: number };

const TONES: Record<string, Tone> = { live: "good", migrating: "warn", returning: "warn", gone: "bad" };
const KEYS_SHOWN = 12;

function share(keys: string[]) {
  const spelled = keys.slice(0, KEYS_SHOWN).map((key) => (key === "*" ? "all that is not assigned" : key));
  const more = keys.length > KEYS_SHOWN ? ` and ${count(keys.length - KEYS_SHOWN)} more` : "";
  return h("span", { class: "long" }, (spelled.join(", ") || "nothing") + more);
}

export function fleet(place: HTMLElement, signal: AbortSignal) {
  const [list, plan, outcome] = [h("div", { id: "instances" }), h("div"), h("span", { role: "status" })];
  const match = h("input", { required: true, placeholder: "cme:*", "aria-label": "Series or pattern" });
  const taker = h("select", { "aria-label": "Instance" });

  async function change(name: string, parameters: Parameters) {
    show(outcome, "Working…");
    try {
      const { moves } = await ask<{ moves?: Move[] }>(`fleet/${name}`, parameters, undefined, "POST");
      const rows = moves?.map((move) => [move.match, move.from, move.to, count(move.rate)]);
      show(plan, rows && table(["Series", "From", "To", "Ticks/s "], rows, "The instances are even enough."));
      show(outcome, parameters.dry_run ? "Nothing was moved." : "Done.");
    } catch (error) {
      show(outcome, (error as Error).message);
    }
  }

  const button = (title: string, label: string, name: string, parameters: Parameters) =>
    h("button", { type: "button", "aria-label": label, onclick: () => change(name, parameters) }, title);
  const onsubmit = (event: SubmitEvent) => {
    event.preventDefault();
    void change("move", { match: match.value, instance: taker.value });
  };
  const form = h(
    "form",
    { onsubmit },
    match,
    taker,
    h("button", { type: "submit" }, "Move"),
    button("Plan a balance", "Plan a balance", "balance", { dry_run: "true" }),
    button("Balance", "Balance now", "balance", {}),
  );
  show(
    place,
    h(
      "div",
      { class: "pipeline" },
      h("section", { class: "card whole" }, h("h2", {}, "Instances"), list),
      h("section", { class: "card whole" }, h("h2", {}, "Moves", outcome), form, plan),
    ),
  );
  void every(1_000, signal, async () => {
    const { instances } = await ask<{ instances: Instance[] }>("fleet", {}, signal);
    const rows = instances.map((one) => [
      one.instance,
      badge(TONES[one.state] ?? "plain", one.state),
      one.rate === null ? "–" : count(one.rate),
      one.pending === null ? "–" : count(one.pending),
      one.http,
      share(one.share),
      instances.length > 1 && button("Drain", `Drain ${one.instance}`, "drain", { instance: one.instance }),
    ]);
    const alone = instances.length === 1 && "Start another daemon with its own --name on the same broker and store.";
    update(
      list,
      table(["Instance", "State", "Ticks/s ", "Pending ", "Address", "Share", "Action"], rows, ""),
      alone && h("p", { class: "none" }, alone),
    );
    update(taker, ...instances.map((one) => h("option", {}, one.instance)));
  });
}
