// Asks for the daemon's status once a second, for every view.

import { askAtOnce, every, ms, type Status } from "./api.ts";
import { reconnect } from "./socket.ts";

export const TREND_SECONDS = 600;
const PATIENCE_MS = 3_000;

const changes = new EventTarget();
let latest: Status | undefined;
let isAway = false;
let aheadMs = 0;

/** The daemon's time, since this machine's clock may differ. */
export const now = () => Date.now() + aheadMs;

/** The status is undefined while the daemon does not answer. */
export function onStatus(signal: AbortSignal, take: (status: Status | undefined) => void) {
  changes.addEventListener("change", () => take(isAway ? undefined : latest), { signal });
  if (latest || isAway) take(isAway ? undefined : latest);
}

async function poll() {
  try {
    latest = await askAtOnce<Status>("status", { trend: 10 }, AbortSignal.timeout(PATIENCE_MS));
    aheadMs = ms(latest.time) - Date.now();
    if (isAway) reconnect();
    isAway = false;
  } catch {
    isAway = true;
  }
  changes.dispatchEvent(new Event("change"));
}

export function start() {
  reconnect();
  void every(1_000, new AbortController().signal, poll);
}
