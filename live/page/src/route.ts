// The view, which lives in the address so that it can be shared.

const KEYS = ["view", "series", "point", "interval", "tz"] as const;

export type Route = { [Key in (typeof KEYS)[number]]?: string | undefined };

export function current(): Route {
  const found = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(KEYS.map((key) => [key, found.get(key) || undefined]));
}

export function link(changes: Route): string {
  const route = { ...current(), ...changes };
  return `#${new URLSearchParams(KEYS.flatMap((key) => (route[key] ? [[key, route[key]]] : [])))}`;
}

export function go(changes: Route) {
  location.hash = link(changes);
}

export const chartOf = (series: string): Route => ({ view: undefined, series, point: undefined });
