// The operator's view.

import {
  ask,
  every,
  type Gap,
  type Lane,
  type LoadedFile,
  ms,
  type RejectGroup,
  type Source,
  type Status,
} from "./api.ts";
import { diagnose, explain } from "./diagnosis.ts";
import { badge, type Child, h, show, type Tone, table, update } from "./dom.ts";
import { count, duration, type Zone } from "./format.ts";
import { onStatus } from "./status.ts";
import { trends } from "./trends.ts";

const TONES: Record<string, Tone> = {
  live: "good",
  finished: "good",
  catching_up: "warn",
  shedding: "bad",
  error: "bad",
};
const ROWS_MAX = 50;

const state = (name: string) => badge(TONES[name] ?? "plain", name.replace("_", " "));

function findings(status: Status | undefined) {
  const found = diagnose(status).map(({ tone, what, todo }) =>
    h("p", { class: `finding ${tone}` }, h("b", {}, what), todo),
  );
  return found.length
    ? found
    : [
        h(
          "p",
          { class: "finding good" },
          h("b", {}, "All is well"),
          "Every link is up, and the store is keeping pace.",
        ),
      ];
}

function sum({ ticks }: Status) {
  return Object.entries(ticks).flatMap(([fate, value], at) => [
    at > 0 && h("i", {}, at === 1 ? "=" : "+"),
    h(
      "span",
      { class: value && (fate === "dropped" || fate === "rejected") ? "down" : undefined },
      h("b", {}, count(value)),
      fate,
    ),
  ]);
}

function lanes(all: Lane[]) {
  const rows = all.map((lane) => [
    `${lane.lane}`,
    state(lane.state),
    count(lane.depth),
    count(lane.spilled),
    `${Math.round(100 * lane.busy)}%`,
    duration(lane.live_age_ms),
    duration(lane.store_lag_ms),
  ]);
  return table(["Lane", "State", "Depth ", "On disk ", "Busy ", "Live age ", "Store lag "], rows, "");
}

function sources(all: Source[]) {
  const rows = all.map((one) => [
    one.source,
    one.silent
      ? badge("bad", "silent")
      : one.warning
        ? badge("warn", "too old")
        : badge(one.rate ? "good" : "plain", one.rate ? "live" : "quiet"),
    count(one.rate),
    one.skew_ms === null ? "–" : duration(one.skew_ms),
    one.silence_s === null ? "–" : duration(1_000 * one.silence_s),
    count(Object.values(one.losses).reduce((a, b) => a + b, 0)),
  ]);
  return table(["Source", "State", "Ticks/s ", "Skew ", "Silence ", "Lost "], rows, "No source has sent a tick yet.");
}

function gaps(all: Gap[], zone: Zone) {
  const rows = all.map((gap) => [
    zone.text(ms(gap.from)),
    duration(ms(gap.to - gap.from)),
    gap.source ? `${gap.source}:${gap.symbol ?? "*"}` : "all",
    explain(gap.reason),
    gap.count === null ? "unknown" : count(gap.count),
  ]);
  return table([`From (${zone.name})`, "Length ", "Series", "Reason", "Missing "], rows, "No gaps are recorded.");
}

function files(all: LoadedFile[]) {
  const rows = all.map((file) => [
    h(
      "span",
      { class: "long", title: file.path },
      file.path.split("/").slice(-2).join("/"),
      h("small", {}, file.reason),
    ),
    state(file.state),
    count(file.stored),
    count(file.rejected),
  ]);
  return table(["File", "State", "Stored ", "Rejected "], rows, "No files have been loaded.");
}

function rejects(all: RejectGroup[], zone: Zone, replay: (group: RejectGroup) => unknown) {
  const rows = all.map((group) => {
    const button = h("button", { type: "button", "aria-label": `Replay ${group.source}: ${group.reason}` }, "Replay");
    button.onclick = () => replay(group);
    const example = h("span", { class: "long" }, h("code", {}, group.example), h("small", {}, group.position));
    return [
      button,
      group.source,
      h("span", { class: "long" }, group.reason),
      count(group.count),
      zone.text(ms(group.last)),
      example,
    ];
  });
  return table(["Action", "Source", "Reason", "Ticks ", "Last", "Newest"], rows, "Nothing has been rejected.");
}

export function pipeline(place: HTMLElement, zone: Zone, signal: AbortSignal) {
  const [verdict, outcome] = [h("section", { id: "findings" }), h("span", { role: "status" })];
  const cards: HTMLElement[] = [];
  const card = (title: string, size: string, extra?: Child) => {
    const body = h("div", { id: title.toLowerCase(), class: "body", tabindex: 0, role: "group", "aria-label": title });
    cards.push(h("section", { class: `card ${size}` }, h("h2", {}, title, extra), body));
    return (...children: Child[]) => update(body, ...children);
  };
  const [showSum, showLanes, showSources] = [card("Ticks", "whole"), card("Lanes", "half"), card("Sources", "half")];
  const [showGaps, showFiles, showRejects] = [
    card("Gaps", "half"),
    card("Files", "half"),
    card("Rejects", "whole", outcome),
  ];
  show(place, h("div", { class: "pipeline" }, verdict, ...trends(zone, signal), ...cards));

  onStatus(signal, (status) => {
    update(verdict, ...findings(status));
    verdict.parentElement?.classList.toggle("away", !status);
    if (!status) return;
    showSum(...sum(status));
    showLanes(lanes(status.lanes));
    showSources(sources(status.sources));
  });

  let isReplaying = false;
  async function replay({ source, reason }: RejectGroup) {
    if (isReplaying) return;
    isReplaying = true;
    show(outcome, "Replaying…");
    const done = await ask<Record<string, number>>("rejects/replay", { source, reason }, undefined, "POST").catch(
      (error: Error) => error,
    );
    isReplaying = false;
    if (done instanceof Error) return show(outcome, done.message);
    const left = done.from_files ? " Rows of files stay: mend the file and load it again." : "";
    show(outcome, `${count(done.stored ?? 0)} stored, ${count(done.rejected ?? 0)} still rejected.${left}`);
  }

  const follow = <T>(name: string, draw: (rows: T[]) => Child, into: (child: Child) => void) => {
    const work = async () =>
      into(draw((await ask<Record<string, T[]>>(name, { limit: ROWS_MAX }, signal))[name] ?? []));
    void every(3_000, signal, work, () => into(h("p", { class: "none" }, "The store does not answer.")));
  };
  follow<Gap>("gaps", (rows) => gaps(rows, zone), showGaps);
  follow<LoadedFile>("files", files, showFiles);
  follow<RejectGroup>("rejects", (rows) => rejects(rows, zone, replay), showRejects);
}
