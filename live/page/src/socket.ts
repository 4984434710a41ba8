// One WebSocket for the page. After a reconnect each subscription starts again, with a new snapshot.

import type { Parameters } from "./api.ts";

export type Received<Snapshot, Update> =
  | { type: "snapshot"; data: Snapshot }
  | { type: "tick" | "candles"; data: Update }
  | { type: "error"; error: { code: string; message: string } };

const RETRY_MS = 500;
const AFTER_ERROR_MS = 2_000;

const subscriptions = new Map<string, { parameters: Parameters; take: (received: never) => void }>();
let socket: WebSocket | undefined;
let count = 0;

function send(id: string) {
  const request = subscriptions.get(id)?.parameters ?? { op: "unsubscribe" };
  if (socket?.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ id, ...request }));
}

/** Also for when the daemon has been away, since a link that has died may not say so. */
export function reconnect() {
  const old = socket;
  const own = new WebSocket(new URL("ws", location.href));
  socket = own;
  old?.close();
  own.onopen = () => subscriptions.keys().forEach(send);
  own.onclose = () => setTimeout(() => socket === own && reconnect(), RETRY_MS);
  own.onmessage = ({ data }) => {
    const received = JSON.parse(data);
    subscriptions.get(received.id)?.take(received as never);
    // A series may yet appear, and the store may come back.
    if (received.type === "error" && received.id) setTimeout(() => socket === own && send(received.id), AFTER_ERROR_MS);
  };
}

export function subscribe<S, U = S>(
  parameters: Parameters,
  signal: AbortSignal,
  take: (received: Received<S, U>) => void,
) {
  if (signal.aborted) return;
  const id = `${++count}`;
  subscriptions.set(id, { parameters, take });
  send(id);
  signal.addEventListener("abort", () => subscriptions.delete(id) && send(id), { once: true });
}
