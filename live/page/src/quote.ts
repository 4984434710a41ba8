// The line above a chart: the series, its newest price, and how fresh that is.

import {
  ask,
  type Candles,
  closeBefore,
  describe,
  every,
  type Listed,
  type Message,
  merged,
  ms,
  priceOf,
  type Values,
} from "./api.ts";
import { badge, h, show, update } from "./dom.ts";
import * as format from "./format.ts";
import { now } from "./status.ts";
import { pinButton } from "./watchlist.ts";

/** Give the values of one point, or of the series itself, with the time of whichever ticked last. */
export function valuesOf(message: Message, point: string | undefined): Values | undefined {
  if (point) return message.points?.find((values) => values.point === point);
  const times = [message, ...(message.points ?? [])].flatMap(({ time }) => time ?? []);
  return times.length ? { ...message, time: Math.max(...times) } : undefined;
}

/** `onLate` hears of a newer tick that was too old to go live. */
export function quote(
  place: HTMLElement,
  series: string,
  point: string | undefined,
  onLate: () => void,
  signal: AbortSignal,
) {
  const [about, prices, age] = [
    h("span", { class: "about" }),
    h("div", { class: "prices" }),
    h("div", { class: "age" }),
  ];
  const colon = series.indexOf(":") + 1;
  const name = h("h1", {}, h("small", {}, series.slice(0, colon)), series.slice(colon), point && ` ${point}`);
  show(place, h("div", { class: "name" }, name, pinButton(series), about), prices, age);
  let [newest, decimals] = [{} as Values, 0];
  let listed: Listed | undefined;
  let days: Candles | undefined;
  const ageMs = () => Math.max(now() - ms(newest.time ?? 0), 0);

  function draw() {
    const price = priceOf(newest);
    decimals = Math.max(
      decimals,
      format.decimalsOf([listed?.tick_size ?? undefined, newest.price, newest.bid, newest.ask]),
    );
    const [change, tone] = format.change(price, closeBefore(days, listed, newest.time));
    const side = (label: "bid" | "ask") =>
      newest[label] !== undefined &&
      h("span", { class: "side" }, h("small", {}, label), format.price(newest[label], decimals));
    const last = price !== undefined && h("span", { class: "last" }, format.price(price, decimals));
    update(prices, last, h("span", { class: tone }, change), side("bid"), side("ask"));
    if (!listed || newest.time === undefined) return;
    const verdict =
      ageMs() <= ms(listed.max_age_ns)
        ? badge("good", "fresh")
        : ageMs() <= ms(listed.silent_after_ns)
          ? badge("warn", "stale")
          : badge("bad", "silent");
    update(age, h("span", {}, `${format.duration(ageMs())} old`), verdict);
  }

  function take(message: Message) {
    const values = valuesOf(message, point);
    if (values && (values.time ?? -Infinity) >= (newest.time ?? -Infinity)) newest = merged(newest, values);
  }

  void every(200, signal, draw);
  void every(2_000, signal, async () => {
    listed ??= await describe(series, signal);
    update(about, listed?.description);
    // A tick that is too old to go live never comes by the socket.
    if (!listed || ageMs() <= ms(listed.max_age_ns)) return;
    const before = newest.time;
    take(await ask<Message>("last", { series }, signal));
    if (newest.time !== before) onLate();
  });
  void every(60_000, signal, async () => {
    await new Promise((resume) => setTimeout(resume, 200));
    if (point || priceOf(newest) !== undefined || newest.time === undefined) {
      days = await ask<Candles>("candles", { series, point, interval: "1d", limit: 2 }, signal);
    }
  });
  const onMessage = (message: Message) => {
    take(message);
    draw();
  };
  return { onMessage, listed: () => listed };
}
