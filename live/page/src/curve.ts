// A series' points side by side, now and an hour ago.

import { ask, every, type Message, merged, priceOf, type Values } from "./api.ts";
import { h, show, svg, update } from "./dom.ts";
import * as format from "./format.ts";
import { link } from "./route.ts";
import { now } from "./status.ts";

const DAYS: Record<string, number> = { D: 1, W: 7, M: 30.4, Y: 365 };
const [LEFT, RIGHT, TOP, BOTTOM] = [40, 84, 44, 40];

/** Tenors go by their length, numbers by their size, and anything else after them by name. */
function rank(point: string): number {
  const tenor = /^(\d+(?:\.\d+)?)([DWMY]?)$/i.exec(point);
  if (tenor) return Number(tenor[1]) * (DAYS[tenor[2]?.toUpperCase() ?? ""] ?? 1);
  return /^(O\/?N|T\/?N|S\/?N|SPOT)$/i.test(point) ? 0 : Number.MAX_VALUE;
}

function absorb(prices: Map<string, number>, message: Message, known = new Map<string, Values>()) {
  for (const values of message.points ?? []) {
    const newest = merged(known.get(values.point), values);
    const price = priceOf(newest);
    known.set(values.point, newest);
    if (price !== undefined) prices.set(values.point, price);
  }
  return prices;
}

export function curve(place: HTMLElement, series: string, signal: AbortSignal): (message: Message) => void {
  const [prices, drawing, labels] = [new Map<string, number>(), svg("g"), svg("g")];
  let earlier = new Map<string, number>();
  const key = h("div", { class: "legend" }, h("b", { class: "now" }, "● now"), "   ┄ an hour ago");
  show(place, key, svg("svg", { class: "curve" }, drawing, labels));

  function draw() {
    const points = [...prices.keys()].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b, "en", { numeric: true }));
    const [width, height, all] = [place.clientWidth, place.clientHeight, [...prices.values(), ...earlier.values()]];
    const [low, high, decimals] = [Math.min(...all), Math.max(...all), format.decimalsOf(prices.values())];
    const x = (at: number) => LEFT + (at * (width - LEFT - RIGHT - 20)) / Math.max(points.length - 1, 1);
    const y = (price: number) => TOP + 16 + ((high - price) / (high - low || 1)) * (height - TOP - BOTTOM - 40);
    const stride = Math.ceil((points.length * 62) / Math.max(width - LEFT - RIGHT, 1));
    const line = (own: Map<string, number>, kind: string) =>
      svg("polyline", {
        class: kind,
        points: points.flatMap((point, at) => (own.has(point) ? [`${x(at)},${y(own.get(point) ?? 0)}`] : [])).join(" "),
      });
    const levels = [0, 1, 2, 3, 4].map((step) => low + ((high - low) * step) / 4);
    show(
      drawing,
      ...levels.flatMap((level) => [
        svg("line", { x1: 0, x2: width - RIGHT + 10, y1: y(level), y2: y(level) }),
        svg("text", { class: "level", x: width - 10, y: y(level) + 4 }, format.price(level, decimals)),
      ]),
      line(earlier, "earlier"),
      line(prices, "now"),
      ...points.flatMap((point, at) => {
        const price = prices.get(point) ?? 0;
        const value =
          at % stride === 0 &&
          svg("text", { class: "value", x: x(at), y: y(price) - 12 }, format.price(price, decimals));
        return [svg("circle", { cx: x(at), cy: y(price), r: points.length > 60 ? 1.5 : 3.5 }), value];
      }),
    );
    const named = points.map(
      (point, at) =>
        at % stride === 0 && svg("a", { href: link({ point }) }, svg("text", { x: x(at), y: height - 14 }, point)),
    );
    update(labels, ...named);
  }

  const resizing = new ResizeObserver(() => prices.size && draw());
  resizing.observe(place);
  signal.addEventListener("abort", () => resizing.disconnect(), { once: true });
  void every(60_000, signal, async () => {
    earlier = absorb(new Map(), await ask<Message>("asof", { series, at: Math.round(now()) - 3_600_000 }, signal));
    if (prices.size) draw();
  });
  const known = new Map<string, Values>();
  return (message) => absorb(prices, message, known).size && draw();
}
