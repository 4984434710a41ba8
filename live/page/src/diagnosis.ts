// What is wrong, and what to do about it.

import type { Status } from "./api.ts";
import { count, duration } from "./format.ts";

export interface Finding {
  tone: "warn" | "bad";
  what: string;
  todo: string;
}

const LINKS: Record<string, [what: string, todo: string]> = {
  nats: ["The broker is away", "Perishable ticks are missed and recorded as a gap. Bring NATS back."],
  store: ["The store is away", "Live prices go on, and ticks wait on disk. Bring the database back."],
  fleet: ["The fleet cannot be coordinated", "Ticks still flow, but nothing is moved or taken over. Check JetStream."],
  durable: ["The durable tier is waiting", "Turn JetStream on, if producers publish to durable.*"],
};

function* findings(status: Status): Generator<Finding> {
  for (const [name, state] of Object.entries(status.links)) {
    const [what, todo] = LINKS[name] ?? [`The link “${name}” is down`, "Its ticks wait in Kafka. Check the brokers."];
    if (state !== "ok")
      yield {
        tone: name in LINKS && name !== "durable" && name !== "fleet" ? "bad" : "warn",
        what,
        todo: `${todo} (${state})`,
      };
  }
  if (status.lanes.some((lane) => lane.state === "shedding")) {
    const todo = "Each loss is listed under Gaps. Free disk space, raise spill_limit, or speed up the store.";
    yield { tone: "bad", what: "Ticks are being dropped", todo };
  }
  if (status.spill.bytes > 0.8 * status.spill.limit_bytes) {
    yield {
      tone: "bad",
      what: "The spill is nearly full",
      todo: "Raise spill_limit, or the oldest ticks will be dropped.",
    };
  }
  if (status.lanes.some((lane) => lane.state === "catching_up")) {
    const waiting = count(status.ticks.pending ?? 0);
    const lag = duration(Math.max(...status.lanes.map((lane) => lane.store_lag_ms)));
    const todo = `${waiting} ticks wait, for up to ${lag}. Live prices are not held up. If it lasts, check the database.`;
    yield { tone: "warn", what: "The store is behind", todo };
  }
  for (const { source, silent, silence_s, warning } of status.sources) {
    const todo = `Nothing for ${duration(1_000 * (silence_s ?? 0))}, in session. Check its feed, then load the gap with --fill.`;
    if (silent) yield { tone: "warn", what: `${source} is silent`, todo };
    else if (warning) yield { tone: "warn", what: `${source} is not going live`, todo: warning };
  }
  if (status.trend.rejected.some((rejected) => rejected > 0)) {
    yield {
      tone: "warn",
      what: "Input is being rejected",
      todo: "See the reasons under Rejects, mend the cause, and replay them.",
    };
  }
}

/** The worst comes first. */
export function diagnose(status: Status | undefined): Finding[] {
  if (!status) {
    const todo = "Start it with `ticklane run`. This page reconnects by itself.";
    return [{ tone: "bad", what: "The daemon does not answer", todo }];
  }
  return [...findings(status)].sort((a, b) => Number(b.tone === "bad") - Number(a.tone === "bad"));
}

const REASONS: Record<string, string> = {
  backlog: "not stored yet",
  backlog_dropped: "the store was too slow",
  broker_away: "the broker was away",
  crash: "the daemon crashed",
  downtime: "the daemon was stopped",
  feed_away: "the feed was away",
  moved: "the series was changing hands",
  taken_over: "its instance died",
  rejects_full: "too many rejects to keep",
  silent: "the source was silent",
  skipped_seq: "the source skipped numbers",
};

export const explain = (reason: string) => REASONS[reason] ?? reason.replaceAll("_", " ");
