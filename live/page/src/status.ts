// Asks for the daemon's status once a second, for every view.

import { askAtOnce, every, ms, type Status } from "./api.ts";
import { reconnect } from "./socket.ts";

export const TREND_SECONDS = 600;
const PATIENCE_MS = 3_000;

const changes = new EventTarget();
let latest: Status | undefined;
const polling = new AbortController();
let onReader: (isAdmitted: boolean) => void;
let aheadMs = 0;
export let isAway = false;
export let party: string | null | undefined;

/** The daemon's time, since this machine's clock may differ. */
export const now = () => Date.now() + aheadMs;

/** The status is undefined while the daemon does not answer. */
export function onStatus(signal: AbortSignal, take: (status: Status | undefined) => void) {
  changes.addEventListener("change", () => take(isAway ? undefined : latest), { signal });
  if (latest || isAway) take(isAway ? undefined : latest);
}

/** A party may not see the status, so it asks only who it is. `party` is null for an admin. */
async function poll() {
  const [patience, wasKnown] = [AbortSignal.timeout(PATIENCE_MS), party !== undefined];
  try {
    const isAdmin = party === null;
    const reply = await (isAdmin
      ? askAtOnce<Status>("status", { trend: 10 }, patience)
      : askAtOnce<{ party: string | null; time: number }>("whoami", {}, patience));
    if ("party" in reply) party = reply.party;
    else latest = reply;
    aheadMs = ms(reply.time) - Date.now();
    if (isAway || !wasKnown) reconnect();
    isAway = false;
  } catch (error) {
    if ([401, 403].includes((error as Error).cause as number)) {
      polling.abort();
      return onReader(false);
    }
    isAway = true;
  }
  if (!wasKnown && party !== undefined) onReader(true);
  if (party === null && !latest && !isAway) return poll();
  changes.dispatchEvent(new Event("change"));
}

/** `take` hears once that the reader is known, and again if they have to sign in. */
export function start(take: (isAdmitted: boolean) => void) {
  onReader = take;
  void every(1_000, polling.signal, poll);
}
