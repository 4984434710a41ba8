// The series that the user has pinned, and this session's movers.

import {
  ask,
  type Candles,
  closeBefore,
  describe,
  every,
  type Listed,
  type Message,
  type Mover,
  merged,
  priceOf,
  type Values,
} from "./api.ts";
import { h, show, svg, update } from "./dom.ts";
import * as format from "./format.ts";
import { chartOf, current, go, link } from "./route.ts";
import { subscribe } from "./socket.ts";

const [PINS_MAX, SUGGESTED, MOVERS] = [50, 7, 6];
const changes = new EventTarget();
let suggested: string[] = [];

/** Until the user pins one, the list shows the first few series. */
function pinned(): string[] {
  return JSON.parse(localStorage.getItem("pinned") ?? "null") ?? suggested;
}

export function pinButton(series: string) {
  const button = h(
    "button",
    { type: "button", class: "pin", "aria-label": "Keep in the watchlist", "data-series": series },
    "★",
  );
  button.ariaPressed = `${pinned().includes(series)}`;
  button.onclick = () => {
    const others = pinned().filter((one) => one !== series);
    localStorage.setItem(
      "pinned",
      JSON.stringify(button.ariaPressed === "true" ? others : [...others, series].slice(-PINS_MAX)),
    );
    changes.dispatchEvent(new Event("change"));
  };
  return button;
}

function spark(closes: number[]) {
  const [low, high] = [Math.min(...closes), Math.max(...closes)];
  const points = closes.map(
    (close, at) => `${(64 * at) / Math.max(closes.length - 1, 1)},${22 - (20 * (close - low)) / (high - low || 1)}`,
  );
  return svg("svg", { viewBox: "0 0 64 24", "aria-hidden": "true" }, svg("polyline", { points: points.join(" ") }));
}

function tags(mover: Mover | undefined) {
  return (["high", "low"] as const).map((end) => {
    const period = (["year", "month"] as const).find((one) => mover?.[`${one}_${end}`]);
    return period && h("span", { class: `tag ${end === "high" ? "up" : "down"}` }, `${period} ${end}`);
  });
}

function row(series: string, signal: AbortSignal) {
  const [marks, line, last, change] = [h("small"), h("span", { class: "spark" }), h("b"), h("small")];
  const colon = series.indexOf(":");
  let [newest, decimals, points] = [{} as Values, 0, 0];
  let days: Candles | undefined;
  let listed: Listed | undefined;

  function draw() {
    const price = priceOf(newest);
    const [text, tone] = format.change(price, closeBefore(days, listed, newest.time));
    update(last, price === undefined && points ? `${points} points` : format.price(price, decimals));
    update(change, text);
    [change.className, line.className] = [tone, `spark ${tone}`];
  }

  subscribe<Message[], Message>({ series, interval: "500ms" }, signal, (received) => {
    const message =
      received.type === "error" ? undefined : received.type === "snapshot" ? received.data[0] : received.data;
    if (message) newest = merged(newest, message);
    decimals = Math.max(decimals, format.decimalsOf([message?.price ?? message?.bid]));
    points = Math.max(points, message?.points?.length ?? 0);
    draw();
  });
  void every(20_000, signal, async () => {
    const candles = (interval: string, limit: number) => ask<Candles>("candles", { series, interval, limit }, signal);
    show(line, spark((await candles("5m", 60)).close));
    listed ??= await describe(series, signal);
    days = await candles("1d", 2);
    draw();
    const { movers } = await ask<{ movers: Mover[] }>("movers", { match: series }, signal);
    update(marks, series.slice(0, colon), ...tags(movers.find((one) => one.series === series)));
  });
  const onclick = (event: MouseEvent) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(chartOf(series));
  };
  const name = h("span", { class: "name" }, h("b", {}, series.slice(colon + 1)), show(marks, series.slice(0, colon)));
  return h(
    "a",
    { href: link(chartOf(series)), class: "row", "data-series": series, onclick },
    name,
    line,
    h("span", { class: "number" }, last, change),
  );
}

/** Keep a row for each series of a list that changes. Rows that stay keep their streams. */
function rows(place: HTMLElement, signal: AbortSignal, whenEmpty: string) {
  const shown = new Map<string, { element: HTMLElement; ending: AbortController }>();
  signal.addEventListener("abort", () => shown.values().forEach(({ ending }) => void ending.abort()), { once: true });
  return (list: string[]) => {
    if (signal.aborted) return;
    for (const [series, { ending }] of shown) if (!list.includes(series) && shown.delete(series)) ending.abort();
    for (const series of list.filter((one) => !shown.has(one))) {
      const ending = new AbortController();
      shown.set(series, { ending, element: row(series, ending.signal) });
    }
    const elements = list.map((series) => shown.get(series)?.element);
    if (!list.length) show(place, h("p", { class: "none" }, whenEmpty));
    else if (place.children.length !== list.length || elements.some((one, at) => one !== place.children[at]))
      show(place, ...elements);
  };
}

export function watchlist(place: HTMLElement, signal: AbortSignal) {
  const [own, leaders] = [h("div", { id: "watchlist" }), h("div", { id: "movers" })];
  const by = h(
    "select",
    { "aria-label": "Rank the movers by" },
    ...["change", "volume", "value"].map((one) => h("option", {}, one)),
  );
  show(place, h("h2", {}, "Watchlist"), own, h("h2", {}, "Movers", by), leaders);
  const [showPinned, showMovers] = [
    rows(own, signal, "Pin a series with the ★ beside its name."),
    rows(leaders, signal, "Nothing has traded in this session."),
  ];

  /** With too many series to rank them all, those of the chart's source are ranked. */
  async function movers(by: string, limit: number) {
    const rank = (match: string) => ask<{ movers: Mover[] }>("movers", { match, by, limit }, signal);
    const found = await rank("*").catch(() => rank(`${current().series?.split(":")[0]}:*`));
    return found.movers.map((one) => one.series);
  }

  function drawPins() {
    showPinned(pinned());
    for (const pin of document.querySelectorAll<HTMLElement>(".pin"))
      pin.ariaPressed = `${pinned().includes(pin.dataset.series ?? "")}`;
  }

  const onError = (error: Error) =>
    !leaders.querySelector("a") && show(leaders, h("p", { class: "none" }, error.message));
  const rank = async () => showMovers(await movers(by.value, MOVERS));
  const suggest = async () => {
    if (suggested.length < SUGGESTED) {
      suggested = (await ask<{ series: Listed[] }>("series", { limit: SUGGESTED }, signal)).series.map(
        (one) => one.series,
      );
    }
    drawPins();
  };
  changes.addEventListener("change", drawPins, { signal });
  by.onchange = () => rank().catch(onError);
  drawPins();
  // The chart goes first.
  setTimeout(() => Promise.all([every(5_000, signal, suggest), every(15_000, signal, rank, onError)]), 300);
}
