// One WebSocket for the page. After a reconnect each subscription starts again, with a new snapshot.

import { type Parameters, token } from "./api.ts";

export type Received<Snapshot, Update> =
  | { type: "snapshot"; data: Snapshot }
  | { type: "tick" | "candles"; data: Update }
  | { type: "error"; error: { code: string; message: string } };

const RETRY_MS = 500;
const AFTER_ERROR_MS = 2_000;

const subscriptions = new Map<string, { parameters: Parameters; take: (received: never) => void; errors: number }>();
let socket: WebSocket | undefined;
let count = 0;

function send(id: string) {
  const request = subscriptions.get(id)?.parameters ?? { op: "unsubscribe" };
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ id, ...request }));
}

/** Also for when the daemon has been away, since a link that has died may not say so. */
export function reconnect() {
  const old = socket;
  const own = new WebSocket(new URL("ws", location.href), token ? ["ticklane", `bearer.${token}`] : []);
  socket = own;
  old?.close();
  own.onopen = () => subscriptions.keys().forEach(send);
  own.onclose = () => setTimeout(() => socket === own && reconnect(), RETRY_MS);
  own.onmessage = ({ data }) => {
    const received = JSON.parse(data);
    const subscription = subscriptions.get(received.id);
    subscription?.take(received as never);
    if (!subscription || received.type !== "error" || received.error.code === "bad_parameter") return;
    // The store may come back, and a series may yet appear. Looking for one is costly, so those tries thin out.
    const doublings = received.error.code.startsWith("unknown") ? Math.min(subscription.errors++, 5) : 0;
    setTimeout(() => socket === own && send(received.id), AFTER_ERROR_MS << doublings);
  };
}

export function disconnect() {
  socket?.close();
  socket = undefined;
}

export function subscribe<S, U = S>(
  parameters: Parameters,
  signal: AbortSignal,
  take: (received: Received<S, U>) => void,
) {
  if (signal.aborted) return;
  const id = `${++count}`;
  subscriptions.set(id, { parameters, take, errors: 0 });
  send(id);
  signal.addEventListener("abort", () => subscriptions.delete(id) && send(id), { once: true });
}
