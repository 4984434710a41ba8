// The chart of one series: its controls, and the streams that feed it.

import { ask, type Candles, every, type Gap, type Message, ms } from "./api.ts";
import { type Bar, candlesBefore, fromCandles, fromTick, PAGE_BARS, ticksBefore } from "./bars.ts";
import { curve } from "./curve.ts";
import { explain } from "./diagnosis.ts";
import { h, show, update } from "./dom.ts";
import * as format from "./format.ts";
import { Plot } from "./plot.ts";
import { quote, valuesOf } from "./quote.ts";
import { go, link, type Route } from "./route.ts";
import { subscribe } from "./socket.ts";

const INTERVALS = ["tick", "1s", "5s", "1m", "5m", "15m", "1h", "4h", "1d", "1w"];
const SECONDS: Record<string, number> = { s: 1, m: 60, h: 3_600, d: 86_400, w: 604_800, mo: 2_592_000 };
const GAPS_NAMED = 3;
const RETRY_MS = 2_000;

function lengthMs(interval: string): number {
  const [, size = 1, unit = "m"] = /^(\d+)(\w+)$/.exec(interval) ?? [];
  return interval === "tick" ? 0 : Number(size) * (SECONDS[unit] ?? 60) * 1_000;
}

function controls(interval: string | undefined, zone: format.Zone, point: string | undefined) {
  const local = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const option = (name: string) => h("option", { selected: name === zone.name }, name);
  const zones: HTMLSelectElement = h(
    "select",
    { id: "zone", "aria-label": "Time zone", onchange: () => go({ tz: zones.value }) },
    ...[...new Set(["UTC", local, zone.name, ...Intl.supportedValuesOf("timeZone")])].map(option),
  );
  const switches = INTERVALS.map((one) =>
    h("a", { id: `interval-${one}`, href: link({ interval: one }), "aria-current": one === interval }, one),
  );
  return [
    interval
      ? h("nav", { "aria-label": "Interval" }, ...switches)
      : h("span", { class: "none" }, "Choose a point on the axis for its history."),
    point && h("a", { href: link({ point: undefined }) }, "Back to the curve"),
    interval && zones,
  ];
}

function describe(gap: Gap, zone: format.Zone): string {
  const missing = gap.count ? `, ${format.count(gap.count)} ticks missing` : "";
  return `Gap of ${format.duration(ms(gap.to - gap.from))} from ${zone.text(ms(gap.from))}: ${explain(gap.reason)}${missing}`;
}

export function chart(place: HTMLElement, route: Route & { series: string }, signal: AbortSignal) {
  const { series, point, interval = "1m" } = route;
  const [head, tools, notice] = [
    h("div", { class: "quote" }),
    h("div", { class: "tools" }),
    h("p", { class: "notice", role: "status" }),
  ];
  const area = h("div", {
    class: "plot",
    tabindex: 0,
    role: "group",
    "aria-label": "Chart. The arrow keys scroll, + and - zoom, and End goes to now.",
  });
  const [gapList, zone] = [h("ul", { class: "gaps" }), new format.Zone(route.tz)];
  show(
    place,
    head,
    show(tools, ...controls(interval, zone, point)),
    h("div", { class: "stage" }, area, notice),
    gapList,
  );
  const onError = (error: { message: string }) => show(notice, error.message);

  // Candles follow late ticks by themselves. A line of ticks is read again.
  const refill = () => interval === "tick" && draw?.({ series }, true);

  function withGaps(plot: Plot) {
    let hadBacklog = false;
    void every(2_000, signal, async () => {
      if (plot.first === undefined) return;
      const { gaps } = await ask<{ gaps: Gap[] }>("gaps", { series, from: plot.first }, signal);
      if (!signal.aborted) plot.setGaps(gaps);
      const hasBacklog = gaps.some((gap) => gap.reason === "backlog");
      if (hadBacklog && !hasBacklog) refill();
      hadBacklog = hasBacklog;
      const more = gaps.length > GAPS_NAMED && h("li", {}, `and ${gaps.length - GAPS_NAMED} earlier`);
      update(gapList, ...gaps.slice(0, GAPS_NAMED).map((gap) => h("li", {}, describe(gap, zone))), more);
    });
    return plot;
  }

  function candles() {
    const step = lengthMs(interval);
    // Days follow the session of the series' class, unless a zone has been chosen.
    const which = { series, point, tz: step >= 86_400_000 && route.tz ? zone.name : undefined };
    const older = (before: number) => candlesBefore({ ...which, interval }, before, signal);
    // A session belongs to the date on which it closes, in its class's zone.
    let own: format.Zone | undefined;
    const label = (time: number) => {
      const listed = which.tz ? undefined : heading.listed();
      own ??= listed && new format.Zone(listed.timezone);
      const end = listed && step === 86_400_000 ? ms(listed.session_ns) - 3_600_001 : 0;
      return (own ?? zone).text(time + Math.max(end, 0)).slice(0, 10);
    };
    const plot = withGaps(new Plot(area, { step, zone, older, onError, ...(step >= 86_400_000 && { label }) }, signal));
    subscribe<Candles>({ ...which, candles: interval, limit: PAGE_BARS }, signal, (received) => {
      if (received.type === "error") return onError(received.error);
      show(
        notice,
        !received.data.time.length && received.type === "snapshot" && "There are no candles of this length.",
      );
      plot[received.type === "snapshot" ? "reset" : "merge"](fromCandles(received.data));
    });
    return () => {};
  }

  function ticks(first: Message) {
    const kind = valuesOf(first, point)?.price === undefined ? "quotes" : "trades";
    const older = (before?: number) => ticksBefore({ series, point }, kind, before, signal);
    const plot = withGaps(new Plot(area, { step: 0, zone, older, onError }, signal));
    // Ticks that come while the history loads wait for it.
    let [newest, waiting] = [-Infinity, undefined as Bar[] | undefined];
    const add = (bar: Bar) => {
      if (bar.time <= newest) return;
      newest = bar.time;
      plot.merge([bar]);
    };
    return async (message: Message, isSnapshot: boolean) => {
      if (!isSnapshot) {
        const values = valuesOf(message, point) as (Message & { trade_time?: number }) | undefined;
        const time = kind === "trades" ? values?.trade_time : values?.time;
        const bars = fromTick({ ...values, time, ...(kind === "quotes" && { price: undefined }) });
        if (waiting) waiting.splice(0, waiting.push(...bars) - PAGE_BARS);
        else bars.forEach(add);
        return;
      }
      const own: Bar[] = [];
      waiting = own;
      while (waiting === own && !signal.aborted) {
        const bars = await older().catch((error) => void onError(error));
        if (!bars) await new Promise((resume) => setTimeout(resume, RETRY_MS));
        else if (waiting === own && !signal.aborted) {
          [newest, waiting] = [bars.at(-1)?.time ?? -Infinity, undefined];
          show(notice);
          plot.reset(bars);
          own.forEach(add);
        }
      }
    };
  }

  function start(first: Message): (message: Message, isSnapshot: boolean) => unknown {
    if (point || !first.points?.length) return interval === "tick" ? ticks(first) : candles();
    show(tools, ...controls(undefined, zone, point));
    return curve(area, series, signal);
  }

  const heading = quote(head, series, point, refill, signal);
  let draw: ReturnType<typeof start> | undefined;
  let wasEmpty = false;
  subscribe<Message[], Message>({ series }, signal, (received) => {
    if (received.type === "error") return onError(received.error);
    const message = received.type === "snapshot" ? received.data[0] : received.data;
    if (!message) return;
    if (received.type === "snapshot") show(notice);
    heading.onMessage(message);
    // The first tick of a series that had none tells what kind of chart it needs.
    const hasValues = valuesOf(message, point) !== undefined;
    if (wasEmpty && hasValues && (interval === "tick" || (message.points && !point)))
      return dispatchEvent(new Event("hashchange"));
    wasEmpty = !hasValues;
    draw ??= start(message);
    draw(message, received.type === "snapshot");
  });
}
