// Where a chart's bars come from. A tick is a bar whose four prices are the same, with no volume.

import { ask, type Candles, ms, type Parameters, priceOf, type Values } from "./api.ts";

export type Bar = Record<"time" | "open" | "high" | "low" | "close" | "volume", number>;

export const PAGE_BARS = 500;
const PAGE_TICKS = 2_000;
const HISTORY_MAX = 250_000;

type History = Record<"price" | "bid" | "ask", (number | null)[]> & { time: number[] };

export function fromCandles(candles: Candles): Bar[] {
  return candles.time.map((time, at) => {
    const of = (column: keyof Candles) => candles[column][at] ?? 0;
    return {
      time: ms(time),
      open: of("open"),
      high: of("high"),
      low: of("low"),
      close: of("close"),
      volume: of("volume"),
    };
  });
}

export function fromTick(values: Values): Bar[] {
  const price = priceOf(values);
  if (price === undefined || values.time === undefined) return [];
  return [{ time: ms(values.time), open: price, high: price, low: price, close: price, volume: 0 }];
}

export async function candlesBefore(which: Parameters, to: number | undefined, signal: AbortSignal) {
  return fromCandles(await ask<Candles>("candles", { ...which, to, limit: PAGE_BARS }, signal));
}

/** The counts of one-second candles tell how far back a page of ticks reaches. Of one millisecond, the last is shown. */
export async function ticksBefore(which: Parameters, kind: string, to: number | undefined, signal: AbortSignal) {
  const of = kind === "trades" ? "trade" : "mid";
  const seconds = await ask<Candles>("candles", { ...which, of, interval: "1s", tz: "UTC", to, limit: 300 }, signal);
  let [first, total] = [seconds.time.length, 0];
  while (first > 0 && total < PAGE_TICKS) total += seconds.count[--first] ?? 0;
  if (!total) return [];
  const from = ms(seconds.time[first] ?? 0);
  const ticks = await ask<History>("history", { ...which, kind, from, to, limit: HISTORY_MAX }, signal);
  const [bars, quote] = [new Map<number, Bar>(), {} as Values];
  ticks.time.forEach((time, at) => {
    [quote.bid, quote.ask] = [ticks.bid[at] ?? quote.bid, ticks.ask[at] ?? quote.ask];
    const values = kind === "trades" ? { price: ticks.price[at] ?? undefined } : quote;
    for (const bar of fromTick({ time, ...values })) bars.set(bar.time, bar);
  });
  return [...bars.values()];
}
