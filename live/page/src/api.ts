// The daemon's HTTP interface. Times are nanoseconds there, and milliseconds here.

export interface Values {
  time?: number;
  price?: number;
  bid?: number;
  ask?: number;
  count?: number;
}

export interface Message extends Values {
  series: string;
  points?: (Values & { point: string })[];
}

export interface Listed {
  series: string;
  description: string | null;
  tick_size: number | null;
  max_age_ns: number;
  silent_after_ns: number;
  timezone: string;
  session_ns: number;
}

export interface Gap {
  from: number;
  to: number;
  source: string | null;
  symbol: string | null;
  reason: string;
  count: number | null;
}

export type Candles = Record<"time" | "open" | "high" | "low" | "close" | "volume" | "count", number[]>;

export interface Mover extends Record<`${"month" | "year"}_${"high" | "low"}`, boolean> {
  series: string;
  price: number;
  previous_close: number | null;
}

export interface Lane
  extends Record<
    "lane" | "depth" | "ring_used" | "spilled" | "busy" | `${"commit" | "live_age" | "store_lag"}_ms`,
    number
  > {
  state: "live" | "catching_up" | "shedding";
}

export interface Source extends Record<"ticks" | "rate" | "gated", number> {
  source: string;
  skew_ms: number | null;
  silence_s: number | null;
  silent: boolean;
  losses: Record<string, number>;
  warning: string | null;
}

export type Trend = Record<"time" | "received" | "stored" | "rejected" | "live_age_ms" | "store_lag_ms", number[]>;

export interface Status {
  name: string;
  time: number;
  links: Record<string, string>;
  ticks: Record<string, number>;
  series: number;
  spill: { bytes: number; limit_bytes: number };
  durable_backlog: number;
  lanes: Lane[];
  sources: Source[];
  trend: Trend;
}

export interface RejectGroup extends Record<"count" | "last", number>, Record<"source" | "reason" | "example", string> {
  position: string | null;
}

export interface LoadedFile
  extends Record<"rows" | "stored" | "rejected", number>,
    Record<"source" | "path" | "state", string> {
  reason: string | null;
}

export type Parameters = Record<string, string | number | undefined>;

export const token = localStorage.getItem("token");

const ANSWER_MS = 15_000;
// A browser has six connections to a host. One stays free for the status, since reads hang while the store stalls.
const READS_MAX = 5;
const turns: (() => void)[] = [];
let reading = 0;

export const ms = (ns: number) => Math.round(ns / 1e6);

/** The price to show: the last trade's, or else the mid. */
export function priceOf({ price, bid, ask }: Values): number | undefined {
  return price ?? (bid !== undefined && ask !== undefined ? (bid + ask) / 2 : (bid ?? ask));
}

/** A message of one tick may have only that tick's fields, and any may lack a trade from before a restart. */
export function merged(older: Values | undefined, newer: Values): Values {
  return { ...(newer.count === 1 ? older : { price: older?.price }), ...newer };
}

export async function describe(series: string, signal: AbortSignal): Promise<Listed | undefined> {
  const found = await ask<{ series: Listed[] }>("series", { match: series }, signal);
  return found.series.find((one) => one.series === series);
}

/** Give the close of the last session that had ended by a time. */
export function closeBefore(days: Candles | undefined, listed: Listed | undefined, time: number | undefined) {
  const hasEnded = (time ?? 0) >= (days?.time.at(-1) ?? 0) + (listed?.session_ns ?? Infinity);
  return days?.close.at(hasEnded ? -1 : -2);
}

export async function ask<T>(name: string, parameters: Parameters, signal?: AbortSignal, method = "GET"): Promise<T> {
  if (reading++ >= READS_MAX) await new Promise<void>((resume) => turns.push(resume));
  try {
    return await askAtOnce(name, parameters, signal, method);
  } finally {
    reading--;
    turns.shift()?.();
  }
}

export async function askAtOnce<T>(
  name: string,
  parameters: Parameters,
  signal?: AbortSignal,
  method = "GET",
): Promise<T> {
  const given = Object.entries(parameters).flatMap(([key, value]) => (value === undefined ? [] : [[key, `${value}`]]));
  const limits = [signal, method === "GET" ? AbortSignal.timeout(ANSWER_MS) : undefined].filter((one) => !!one);
  const request = {
    method,
    signal: AbortSignal.any(limits),
    headers: new Headers(token ? { Authorization: `Bearer ${token}` } : {}),
  };
  for (;;) {
    const reply = await fetch(`api/${name}?${new URLSearchParams(given)}`, request);
    const body = await reply.json();
    if (reply.ok) return body;
    if (body.error.code !== "rate_limited") throw new Error(body.error.message, { cause: reply.status });
    await new Promise((resume) => setTimeout(resume, 1_000 * Number(reply.headers.get("Retry-After"))));
  }
}

/** Run some work now, and again this long after each time that it ends, for as long as the page is in view. */
export async function every(
  pauseMs: number,
  signal: AbortSignal,
  work: () => unknown,
  onError?: (error: Error) => void,
) {
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    try {
      if (isFirst || !document.hidden) await work();
    } catch (error) {
      if (!signal.aborted) onError?.(error as Error);
    }
    await new Promise((resume) => setTimeout(resume, pauseMs));
  }
}
